#include <algorithm>
#include <array>
#include <cmath>

#include "base/loop_nest.h"
#include "kernels/elementwise/kernels.h"
#include "ops/common/planned_copies.h"
#include "ops/elementwise/operands.h"

namespace opsmith {
namespace {

/// By how far a code is below its row's largest, in units of 2^-24.
using Exponentials = std::array<int32_t, 256>;

Exponentials exponentials_of(float scale) {
  Exponentials table;
  const double ratio = std::exp(-double{scale});
  double value = 0x1p24;
  for (int32_t& entry : table) {
    entry = static_cast<int32_t>(std::lround(value));
    value *= ratio;
  }
  return table;
}

/// The sums are of integers, so every level gives the same codes.
void softmax_of_codes(const ElementwiseKernels& kernels, const Exponentials& table,
                      const MapRows& m, float* terms) {
  const uint8_t flip = m.in[0].format.flip();
  const int64_t count = m.count;
  for (int64_t r = 0; r < m.rows; ++r) {
    const auto* codes = reinterpret_cast<const uint8_t*>(m.in[0].row(r));
    uint8_t largest = 0;
    for (int64_t i = 0; i < count; ++i) largest = std::max<uint8_t>(largest, codes[i] ^ flip);
    int64_t total = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int32_t term = table[largest - (codes[i] ^ flip)];
      terms[i] = static_cast<float>(term);
      total += term;
    }
    RealFormat to = m.out.format;
    to.scale *= static_cast<float>(total);
    kernels.convert(
        {{m.out.row(r), 0, to}, {{reinterpret_cast<std::byte*>(terms), 0, {}}}, 1, count, 0, 0, 0});
  }
}

void add_softmax(Planner& planner, const ConstScaledView& x, const ScaledView& out, int axis) {
  const Check check = planner.check();
  const RealFormat from = ops::elementwise::checked_format(check, "x", x);
  const RealFormat to = ops::elementwise::checked_format(check, "out", out);
  ops::elementwise::check_alike(check, "x", x, out);
  check.shape("out", out, x.shape());
  check.writable("out", out);
  axis = ops::elementwise::checked_axis(check, axis, x.rank());
  if (x.elements() == 0) return;

  Dims order;
  for (const int64_t other : memory_order(x)) {
    if (other != axis) order.push_back(other);
  }
  order.push_back(axis);
  const Place input = contiguous_input(planner, planner.input(permuted(x, order))).place;
  const PlannedOutput output(planner, planner.output(permuted(out, order)));
  const int64_t count = x.size(axis);
  const int64_t stride = count * size_of(x.dtype());
  const auto table =
      from.coded() ? std::make_shared<Exponentials>(exponentials_of(from.scale)) : nullptr;
  planner.add_ranges(
      x.elements() / count, 16 * count + 256, x.dtype() == DType::float32 ? 0 : 4 * count,
      [=, result = output.place, kernels = &elementwise_kernels(planner.isa())](
          const Task& task, int64_t begin, int64_t end) {
        const MapRows rows{{task.frame.at(result + begin * stride), stride, to},
                           {{task.frame.at(input + begin * stride), stride, from}},
                           end - begin,
                           count,
                           0,
                           0,
                           0};
        auto* terms = reinterpret_cast<float*>(task.scratch);
        table ? softmax_of_codes(*kernels, *table, rows, terms) : kernels->softmax(rows, terms);
      });
  output.commit(planner);
}

}  // namespace

void softmax(const Context& context, ConstScaledView x, ScaledView out, int axis) {
  run_once(context, "softmax", [&](Planner& planner) { add_softmax(planner, x, out, axis); });
}

Plan plan_softmax(const Context& context, ConstScaledView x, ScaledView out, int axis) {
  return plan_of(context, "softmax", [&](Planner& planner) { add_softmax(planner, x, out, axis); });
}

}  // namespace opsmith
