#include <algorithm>
#include <vector>

#include "kernels/conv/kernels.h"
#include "ops/common/bytes.h"
#include "ops/common/planned_copies.h"
#include "ops/elementwise/operands.h"
#include "opsmith/conv.h"

namespace opsmith {
namespace {

std::vector<Between> sources(int64_t inputs, int64_t outputs, int64_t step, bool align_corners) {
  const double ratio = align_corners ? static_cast<double>(inputs - 1) /
                                           static_cast<double>(std::max<int64_t>(outputs - 1, 1))
                                     : static_cast<double>(inputs) / static_cast<double>(outputs);
  const double centre = align_corners ? 0 : 0.5;
  std::vector<Between> found(outputs);
  for (int64_t i = 0; i < outputs; ++i) {
    const double place = std::clamp((static_cast<double>(i) + centre) * ratio - centre, 0.0,
                                    static_cast<double>(inputs - 1));
    const auto first = static_cast<int64_t>(place);
    found[i] = {first * step, std::min(first + 1, inputs - 1) * step,
                static_cast<float>(place - static_cast<double>(first))};
  }
  return found;
}

void add_resize(Planner& planner, const ConstScaledView& x, const ScaledView& out,
                bool align_corners) {
  const Check check = planner.check();
  const RealFormat from = ops::elementwise::checked_format(check, "x", x);
  const RealFormat to = ops::elementwise::checked_format(check, "out", out);
  ops::elementwise::check_alike(check, "x", x, out);
  check.rank("x", x, 4);
  check.rank("out", out, 4);
  check.shape("out", out, {x.size(0), out.size(1), out.size(2), x.size(3)});
  check.writable("out", out);
  if (out.elements() == 0) return;
  check.that(x.elements() > 0, "an image must have pixels, got {} x {}", x.size(1), x.size(2));

  const Place input = contiguous_input(planner, planner.input(x)).place;
  const PlannedOutput output(planner, planner.output(out));
  const int64_t image_bytes = row_bytes(x), line_bytes = row_bytes(out, 2), channels = x.size(3);
  planner.add_ranges(out.size(0) * out.size(1), out.size(2) * (8 * channels + 64), 0,
                     [=, rows = sources(x.size(1), out.size(1), row_bytes(x, 2), align_corners),
                      columns = sources(x.size(2), out.size(2), row_bytes(x, 3), align_corners),
                      result = output.place, kernel = conv_kernels(planner.isa()).resize](
                         const Task& task, int64_t begin, int64_t end) {
                       const int64_t height = std::ssize(rows), width = std::ssize(columns);
                       for (int64_t number = begin; number < end; ++number) {
                         kernel({from, to, task.frame.at(input + number / height * image_bytes),
                                 rows[number % height], columns.data(), width, channels,
                                 task.frame.at(result + number * line_bytes), line_bytes / width});
                       }
                     });
  output.commit(planner);
}

}  // namespace

void resize_bilinear(const Context& context, ConstScaledView x, ScaledView out,
                     bool align_corners) {
  run_once(context, "resize_bilinear",
           [&](Planner& planner) { add_resize(planner, x, out, align_corners); });
}

Plan plan_resize_bilinear(const Context& context, ConstScaledView x, ScaledView out,
                          bool align_corners) {
  return plan_of(context, "resize_bilinear",
                 [&](Planner& planner) { add_resize(planner, x, out, align_corners); });
}

}  // namespace opsmith
