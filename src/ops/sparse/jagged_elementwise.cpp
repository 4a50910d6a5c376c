#include <cstring>

#include "ops/sparse/combine.h"
#include "ops/sparse/lines.h"
#include "opsmith/jagged.h"

namespace opsmith {
namespace {

/// Calls `inside(line, first row, rows)` for the rows of values that each line of the dense form
/// covers, and `outside(first row, rows)` for the others. Some of those may also be called for
/// again as inside, afterwards.
void for_each_line(const Context& context, const ops::sparse::Lines& lines, int64_t rows,
                   int64_t row_cost, const auto& inside, const auto& outside) {
  const auto all_outside = [&](int64_t first, int64_t last) {
    for_each_range(context, last - first, row_cost,
                   [&](int64_t begin, int64_t end) { outside(first + begin, end - begin); });
  };
  // With one level the lines cover all the segments, and each deals with what it cuts off.
  const bool covered = lines.levels() == 1 && lines.count() > 0 && rows > 0;
  all_outside(0, covered ? lines.rows(0).begin : rows);
  if (covered) all_outside(lines.rows(lines.count() - 1).end, rows);
  if (lines.count() == 0) return;
  const int64_t line_cost = (rows / lines.count() + 1) * row_cost;
  for_each_range(context, lines.count(), line_cost, [&](int64_t first, int64_t last) {
    for (int64_t line = first; line < last; ++line) {
      const auto [begin, end] = rows > 0 ? lines.rows(line) : ops::sparse::Lines::Rows{};
      const int64_t used = std::min(end - begin, lines.length());
      inside(line, begin, used);
      if (covered && begin + used < end) outside(begin + used, end - begin - used);
    }
  });
}

void combine_with_dense(const Check& check, const Context& context, const ConstView& values,
                        std::span<const ConstView> offsets, const ConstView& dense,
                        const ConstView& second, bool multiplies, const View& out) {
  const ops::sparse::Lines lines(check, context, values, offsets, dense);
  const ops::sparse::Combiner combine(check, context.isa(), values.dtype());
  if (second.present()) {
    check.shape("the second dense tensor", second, dense.shape());
    check.dtype("the second dense tensor", second, dense.dtype());
  }
  check.output("out", out, values.dtype(), values.shape());
  if (out.elements() == 0) return;
  const Contiguous x(context, values), y(context, dense), z(context, second);
  const int64_t bytes = row_bytes(values), width = with_trailing({}, values).product();
  const auto run = [&](int64_t row, int64_t rows, const std::byte* b, const std::byte* c) {
    combine({x.as<std::byte>() + row * bytes, b, c, out.as<std::byte>() + row * bytes, rows * width,
             multiplies});
  };
  for_each_line(
      context, lines, values.size(0), 3 * bytes,
      [&](int64_t line, int64_t row, int64_t rows) {
        const int64_t start = line * lines.length() * bytes;
        if (rows > 0)
          run(row, rows, y.as<std::byte>() + start,
              z.present() ? z.as<std::byte>() + start : nullptr);
      },
      [&](int64_t row, int64_t rows) { run(row, rows, nullptr, nullptr); });
}

}  // namespace

void jagged_dense_add(const Context& context, ConstView values, std::span<const ConstView> offsets,
                      ConstView dense, View out, ConstView second_dense) {
  combine_with_dense(
      Check(second_dense.present() ? "jagged_dense_dense_elementwise_add_jagged_output"
                                   : "jagged_dense_elementwise_add_jagged_output"),
      context, values, offsets, dense, second_dense, false, out);
}

void jagged_dense_mul(const Context& context, ConstView values, std::span<const ConstView> offsets,
                      ConstView dense, View out) {
  combine_with_dense(Check("jagged_dense_elementwise_mul"), context, values, offsets, dense, {},
                     true, out);
}

void jagged_jagged_mul_to_dense(const Context& context, ConstView values, ConstView factors,
                                std::span<const ConstView> offsets, View dense) {
  const Check check("jagged_dense_elementwise_mul_backward");
  const ops::sparse::Lines lines(check, context, values, offsets, dense);
  const ops::sparse::Combiner combine(check, context.isa(), values.dtype());
  check.shape("the other values", factors, values.shape());
  check.dtype("the other values", factors, values.dtype());
  check.output("the dense tensor", dense, values.dtype(), dense.shape());
  if (dense.elements() == 0) return;
  const Contiguous x(context, values), y(context, factors);
  const int64_t bytes = row_bytes(values), width = with_trailing({}, values).product();
  for_each_line(
      context, lines, values.size(0), 4 * bytes,
      [&](int64_t line, int64_t row, int64_t rows) {
        std::byte* to = dense.as<std::byte>() + line * lines.length() * bytes;
        combine({x.as<std::byte>() + row * bytes, y.as<std::byte>() + row * bytes, nullptr, to,
                 rows * width, true});
        std::memset(to + rows * bytes, 0, (lines.length() - rows) * bytes);
      },
      [](int64_t, int64_t) {});
}

}  // namespace opsmith
