// Summing bags of a table's rows, with the embedding operators' kernel.

#include "graph/nodes/nodes.h"
#include "kernels/embedding/kernels.h"
#include "ops/common/planned_copies.h"
#include "ops/elementwise/maps.h"

namespace opsmith::graph {
namespace {

void add_offsets_check(Planner& planner, const Array& offsets, int64_t id_count) {
  planner.add_ranges(offsets.elements() - 1, 8, 0,
                     [=, check = planner.check()](const Task& task, int64_t first, int64_t end) {
                       const IndexArray starts = indices_of(task.frame, offsets);
                       check.that(starts[0] == 0, "the first offset must be 0, got {}", starts[0]);
                       for (int64_t bag = first; bag < end; ++bag) {
                         check.that(
                             starts[bag] <= starts[bag + 1] && starts[bag + 1] <= id_count,
                             "offsets must ascend within the {} ids, but bag {} runs from {} to {}",
                             id_count, bag, starts[bag], starts[bag + 1]);
                       }
                     });
}

/// The ids, with `no_row`, which the kernel skips, in place of `padding_row`.
Array without_padding(Planner& planner, const Array& ids, int64_t padding_row) {
  if (padding_row == no_row) return ids;
  const Array kept = planner.temporary(DType::int64, ids.shape());
  planner.add_ranges(ids.elements(), 16, 0, [=](const Task& task, int64_t begin, int64_t end) {
    const IndexArray given = indices_of(task.frame, ids);
    for (int64_t i = begin; i < end; ++i)
      task.frame.at<int64_t>(kept.place)[i] = given[i] == padding_row ? no_row : given[i];
  });
  return kept;
}

}  // namespace

Slot plan_pool_rows(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  std::vector<Slot> operands;
  for (size_t position = 0; position < 4; ++position) {
    const Slot x = as_floats(builder, call.input(position));
    // The table's rows may lie anywhere, so a large one is not copied.
    const bool is_readable = !x.present() || x.layout.contiguous(x.rank() - 1);
    operands.push_back(is_readable ? x : builder.contiguous(x));
  }
  const Slot out = builder.allocate(DType::float32, call.shape, {0, 1});

  Planner planner(builder.context(), "pool_rows");
  const Array table = planner.input(operands[0].layout), given = planner.input(operands[1].layout);
  const Array offsets = planner.input(operands[2].layout);
  const Array factors = planner.input(operands[3].layout), sums = planner.output(out.layout);
  ops::elementwise::add_index_check(planner, given, table.size(0));
  add_offsets_check(planner, offsets, given.elements());
  const Array ids = without_padding(planner, given, call.node.padding_row);
  const int64_t bags = sums.elements() > 0 ? sums.size(0) : 0;
  const int64_t bag_cost = 4 * sums.size(1) * (1 + ids.elements() / std::max<int64_t>(bags, 1));
  planner.add_ranges(
      bags, bag_cost, 0,
      [=, pool = embedding_kernels(planner.isa()).pool](const Task& task, int64_t first,
                                                        int64_t end) {
        const Frame& frame = task.frame;
        const auto rows_from = [&](const Array& matrix, int64_t row) {
          Rows rows = rows_of(matrix);
          rows.data = frame.at<std::byte>(matrix.place) + row * rows.stride;
          return rows;
        };
        const float* scales = factors.present() ? frame.at<float>(factors.place) : nullptr;
        pool(rows_from(table, 0),
             {indices_of(frame, ids), indices_of(frame, offsets), scales, false, first, end},
             rows_from(sums, first));
      });
  builder.call(planner.plan(), operands, out);
  return out;
}

}  // namespace opsmith::graph
