#include <algorithm>

#include "base/loop_nest.h"
#include "kernels/attention/kernels.h"
#include "ops/common/float_rows.h"
#include "ops/common/planned_copies.h"
#include "ops/elementwise/operands.h"
#include "opsmith/attention.h"

namespace opsmith {
namespace {

/// The first element of each row, repeated to the shape `rows`, whose last size is 1.
ConstView row_starts(const Check& check, std::string_view name, const ConstView& view,
                     const Dims& rows) {
  return ops::elementwise::broadcast(check, name, sliced(view, view.rank() - 1, 0, 1), rows);
}

void add_rotary(Planner& planner, const ConstView& x, const ConstView& cos, const ConstView& sin,
                const View& out, const RotaryOptions& options) {
  const Check check = planner.check();
  check.kernel_float("x", x);
  check.kernel_float("cos", cos);
  check.that(x.rank() > 0 && cos.rank() > 0, "x and cos must each have an axis");
  check.dtype("sin", sin, cos.dtype());
  check.shape("sin", sin, cos.shape());
  check.dtype("out", out, x.dtype());
  check.shape("out", out, x.shape());
  check.writable("out", out);
  const int last = x.rank() - 1;
  const int64_t width = x.size(last), columns = options.columns.value_or(width);
  const int64_t angles = cos.size(cos.rank() - 1);
  check.that(columns >= 0 && columns <= width && columns % 2 == 0,
             "an even number of x's {} columns must turn, got {}", width, columns);
  check.that(angles == columns || 2 * angles == columns,
             "{} columns turn, so cos must have {} or {} in its last axis, got shape {}", columns,
             columns / 2, columns, cos.shape());
  Dims rows = x.shape();
  rows[last] = 1;
  row_starts(check, "a row of cos", cos, rows);
  if (x.elements() == 0) return;

  const Array input = contiguous_input(planner, planner.input(x), last);
  const Array cosines = contiguous_input(planner, planner.input(cos), cos.rank() - 1);
  const Array sines = contiguous_input(planner, planner.input(sin), cos.rank() - 1);
  const PlannedOutput output(planner, planner.output(out), last);
  const ConstView views[] = {
      row_starts(check, "out", output, rows), row_starts(check, "x", input, rows),
      row_starts(check, "cos", cosines, rows), row_starts(check, "sin", sines, rows)};
  planner.add_ranges(
      rows.product(), 12 * width + 128, 12 * width,
      [=, nest = LoopNest(views), interleaved = options.interleaved,
       places = std::array{output.place, input.place, cosines.place, sines.place},
       values = FloatRows(planner.isa(), x.dtype()), tables = FloatRows(planner.isa(), cos.dtype()),
       kernel = attention_kernels(planner.isa()).rotate_row](const Task& task, int64_t begin,
                                                             int64_t end) {
        auto* buffer = reinterpret_cast<float*>(task.scratch);
        const LoopNest::Loop inner = nest.loops[0];
        LoopNest::Offsets outer{};
        for (int64_t row = begin; row < end; ++row) {
          const int64_t within = row % inner.size;
          if (row == begin || within == 0) outer = nest.offsets(1, row / inner.size);
          const auto at = [&](int i) {
            return task.frame.at(places[i] + (outer[i] + within * inner.strides[i]));
          };
          const RotaryRow turn{.x = values.read(at(1), width, buffer),
                               .cos = tables.read(at(2), angles, buffer + width),
                               .sin = tables.read(at(3), angles, buffer + 2 * width),
                               .out = values.draft(at(0), buffer),
                               .pairs = columns / 2,
                               .interleaved = interleaved,
                               .by_column = angles == columns};
          kernel(turn);
          if (turn.out != turn.x) std::copy(turn.x + columns, turn.x + width, turn.out + columns);
          values.commit(turn.out, width, at(0));
        }
      });
  output.commit(planner);
}

}  // namespace

void rotary_embedding(const Context& context, ConstView x, ConstView cos, ConstView sin, View out,
                      const RotaryOptions& options) {
  run_once(context, "rotary_embedding",
           [&](Planner& planner) { add_rotary(planner, x, cos, sin, out, options); });
}

Plan plan_rotary_embedding(const Context& context, ConstView x, ConstView cos, ConstView sin,
                           View out, const RotaryOptions& options) {
  return plan_of(context, "rotary_embedding",
                 [&](Planner& planner) { add_rotary(planner, x, cos, sin, out, options); });
}

}  // namespace opsmith
