#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "base/loop_nest.h"
#include "kernels/elementwise/kernels.h"
#include "ops/common/contiguous.h"
#include "ops/elementwise/operands.h"
#include "runtime/tasks.h"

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

}  // namespace

void softmax(const Context& context, ConstScaledView x, ScaledView out, int axis) {
  const Check check("softmax");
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
  const Contiguous input(context, permuted(x, order));
  const ContiguousOutput output(permuted(out, order));
  const int64_t count = x.size(axis);
  const int64_t stride = count * size_of(x.dtype());
  const Exponentials table = from.coded() ? exponentials_of(from.scale) : Exponentials{};
  for_each_share(context, x.elements() / count, 16 * count + 256, [&](int64_t begin, int64_t end) {
    const Buffer terms = x.dtype() == DType::float32 ? Buffer() : Buffer(4 * count);
    const MapRows rows{
        {output.as<std::byte>() + begin * stride, stride, to},
        {{const_cast<std::byte*>(input.as<std::byte>()) + begin * stride, stride, from}},
        end - begin,
        count,
        0,
        0,
        0};
    const ElementwiseKernels& kernels = elementwise_kernels(context.isa());
    from.coded() ? softmax_of_codes(kernels, table, rows, terms.data<float>())
                 : kernels.softmax(rows, terms.data<float>());
  });
  output.commit(context);
}

}  // namespace opsmith
