#include <cstring>
#include <numeric>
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
  const int64_t stride = input.byte_stride(0), to_stride = selection.to.byte_stride(0);
  const auto copy_rows = [&](auto size) {
    for_each_range(context, selection.to.size(0), 2 * size + 16, [=](int64_t begin, int64_t end) {
      const int64_t distance = prefetch_distance(size);
      for (int64_t i = begin; i < end; ++i) {
        if (size > 8 && i + distance < end) {
          prefetch(from + rows[i + distance] * stride, std::min<int64_t>(size, 1024));
        }
        std::memcpy(to + i * to_stride, from + rows[i] * stride, size);
      }
    });
  };
  if (bytes == 4) return copy_rows(std::integral_constant<int64_t, 4>{});
  if (bytes == 8) return copy_rows(std::integral_constant<int64_t, 8>{});
  copy_rows(bytes);
}

void sum_rows_back(const Check& check, const Context& context, const RowSelection& selection,
                   IndexArray rows) {
  ops::sparse::sum_by_source(check, context, rows, Contiguous(context, selection.from),
                             {selection.from.size(0)}, selection.to, {selection.to.size(0)});
}

// Checks every selection, then runs them. In the backward direction the indices address `to`.
void run_group(const Check& check, const Context& context, std::span<const RowSelection> selections,
               bool backward) {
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
    costs.push_back(gathered.bytes() + s.to.bytes() + 16 * s.rows.size(0));
  }
  for_each_job(context, costs, [&](const Context& threads, int64_t i) {
    if (backward) return sum_rows_back(check, threads, selections[i], rows[i].indices());
    select_rows(threads, selections[i], rows[i].indices());
  });
}

void run_checked_group(const Check& check, const Context& context,
                       std::span<const RowSelection> selections, bool backward) {
  for (const RowSelection& s : selections)
    check.output("the output", s.to, s.from.dtype(), s.to.shape());
  run_group(check, context, selections, backward);
}

void run_batch(const Check& check, const Context& context, const ConstView& given,
               const BatchSelection& batch, const View& out, bool backward) {
  const auto [input_size, output_size] = batch.sizes();
  check.shape(backward ? "the gradient" : "inputs", given, {backward ? output_size : input_size});
  check.output("out", out, given.dtype(), {backward ? input_size : output_size});
  const Contiguous from(context, given), rows(context, batch.rows);
  const int64_t size = size_of(out.dtype());
  const int64_t all_columns = std::accumulate(batch.widths.begin(), batch.widths.end(), int64_t{0});
  std::vector<RowSelection> selections;
  for (int64_t i = 0, matrix = 0, selected = 0, row = 0; i < std::ssize(batch.counts); ++i) {
    const int64_t count = batch.counts[i], width = batch.widths[i];
    const auto side = [&]<class Void>(const BasicView<Void>& flat, bool is_selected) {
      // An empty array may have no address to count from.
      const int64_t start = flat.elements() == 0 ? 0 : is_selected ? selected : matrix;
      return BasicView<Void>(flat.template as<std::byte>() + start * size, flat.dtype(),
                             {is_selected ? count : batch.heights[i], width},
                             {is_selected && batch.interleaved ? all_columns : width, 1});
    };
    selections.push_back({side(ConstView(from), backward),
                          {rows.indices().address(row), rows.dtype(), {count}},
                          side(out, !backward)});
    matrix += batch.heights[i] * width;
    selected += batch.interleaved ? width : count * width;
    row += count;
  }
  run_group(check, context, selections, backward);
}

}  // namespace

void group_index_select(const Context& context, std::span<const RowSelection> selections) {
  run_checked_group(Check("group_index_select_dim0"), context, selections, false);
}

void group_index_select_backward(const Context& context, std::span<const RowSelection> selections) {
  run_checked_group(Check("group_index_select_dim0_backward"), context, selections, true);
}

std::pair<int64_t, int64_t> BatchSelection::sizes() const {
  const Check check("batch_index_select_dim0");
  check.that(
      heights.size() == counts.size() && widths.size() == counts.size(),
      "input_num_indices, input_rows and input_columns must be equally long, got {}, {} and {}",
      counts.size(), heights.size(), widths.size());
  check.index_vector("indices", rows);
  int64_t inputs = 0, outputs = 0, listed = 0, columns = 0;
  for (size_t i = 0; i < counts.size(); ++i) {
    const auto adds = [](int64_t& total, int64_t a, int64_t b) {
      int64_t product = 0;
      return a >= 0 && b >= 0 && !__builtin_mul_overflow(a, b, &product) &&
             !__builtin_add_overflow(total, product, &total);
    };
    check.that(adds(inputs, heights[i], widths[i]) && adds(outputs, counts[i], widths[i]) &&
                   adds(listed, counts[i], 1) && adds(columns, widths[i], 1),
               "input {} cannot have {} rows, {} columns and {} indices", i, heights[i], widths[i],
               counts[i]);
    check.that(!interleaved || counts[i] == counts[0],
               "permute_output_dim_0_1 needs equal input_num_indices, got {} and {}", counts[0],
               counts[i]);
  }
  check.that(listed == rows.size(0), "input_num_indices add up to {}, but there are {} indices",
             listed, rows.size(0));
  return {inputs, outputs};
}

void batch_index_select(const Context& context, ConstView matrices, const BatchSelection& selection,
                        View out) {
  run_batch(Check("batch_index_select_dim0"), context, matrices, selection, out, false);
}

void batch_index_select_backward(const Context& context, ConstView gradient,
                                 const BatchSelection& selection, View out) {
  run_batch(Check("batch_index_select_dim0_backward"), context, gradient, selection, out, true);
}

}  // namespace opsmith
