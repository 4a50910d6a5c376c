#include <cstring>
#include <vector>

#include "base/prefetch.h"
#include "ops/common/bytes.h"
#include "ops/common/checked_indices.h"
#include "ops/sparse/sum_by_source.h"
#include "opsmith/sparse.h"

namespace opsmith {
namespace {

void select_rows(const Context& context, const RowSelection& selection, IndexArray rows) {
  const int64_t bytes = row_bytes(selection.from);
  if (bytes == 0) return;
  const Contiguous input(context, selection.from, 1);
  const auto* from = input.as<std::byte>();
  auto* to = selection.to.as<std::byte>();
  const int64_t stride = input.byte_stride(0);
  const auto copy_rows = [&](auto size) {
    for_each_range(context, selection.to.size(0), 2 * size + 16, [=](int64_t begin, int64_t end) {
      const int64_t distance = prefetch_distance(size);
      for (int64_t i = begin; i < end; ++i) {
        if (size > 8 && i + distance < end) {
          prefetch(from + rows[i + distance] * stride, std::min<int64_t>(size, 1024));
        }
        std::memcpy(to + i * size, from + rows[i] * stride, size);
      }
    });
  };
  if (bytes == 4) return copy_rows(std::integral_constant<int64_t, 4>{});
  if (bytes == 8) return copy_rows(std::integral_constant<int64_t, 8>{});
  copy_rows(bytes);
}

// Checks every selection, then runs them. In the backward direction the indices address `to`.
void run_group(const Check& check, const Context& context, std::span<const RowSelection> selections,
               bool backward,
               FunctionRef<void(const Context&, const RowSelection&, IndexArray)> run) {
  std::vector<Contiguous> rows;
  std::vector<int64_t> costs;
  rows.reserve(selections.size());
  for (const RowSelection& s : selections) {
    check.that(s.from.rank() >= 1 && s.to.rank() >= 1, "input {} has no rows to select",
               rows.size());
    const ConstView addressed = backward ? ConstView(s.to) : s.from;
    const ConstView gathered = backward ? s.from : ConstView(s.to);
    rows.push_back(checked_indices(check, context, format_text("indices_group[{}]", rows.size()),
                                   s.rows, addressed.size(0)));
    check.shape("the selected rows", gathered, with_trailing(s.rows.shape(), addressed));
    check.output("the output", s.to, s.from.dtype(), s.to.shape());
    costs.push_back(gathered.bytes() + s.to.bytes() + 16 * s.rows.size(0));
  }
  for_each_job(context, costs, [&](const Context& threads, int64_t i) {
    run(threads, selections[i], rows[i].indices());
  });
}

}  // namespace

void group_index_select(const Context& context, std::span<const RowSelection> selections) {
  run_group(Check("group_index_select_dim0"), context, selections, false,
            [](const Context& threads, const RowSelection& selection, IndexArray rows) {
              select_rows(threads, selection, rows);
            });
}

void group_index_select_backward(const Context& context, std::span<const RowSelection> selections) {
  const Check check("group_index_select_dim0_backward");
  run_group(check, context, selections, true,
            [&](const Context& threads, const RowSelection& s, IndexArray rows) {
              ops::sparse::sum_by_source(check, threads, rows, Contiguous(threads, s.from),
                                         {s.from.size(0)}, s.to, {s.to.size(0)});
            });
}

}  // namespace opsmith
