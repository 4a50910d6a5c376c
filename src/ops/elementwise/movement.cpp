#include "base/contiguous.h"
#include "base/loop_nest.h"
#include "ops/elementwise/operands.h"
#include "opsmith/elementwise.h"

namespace opsmith {
namespace {

void check_output(const Check& check, const ConstView& x, const View& out) {
  check.that(out.present(), "out is missing");
  check.dtype("out", out, x.dtype());
  check.writable("out", out);
}

View slice(const View& view, int axis, int64_t first, int64_t count) {
  Dims shape = view.shape();
  shape[axis] = count;
  return {view.as<std::byte>() + (count > 0 ? first * view.byte_stride(axis) : 0), view.dtype(),
          shape, view.strides()};
}

}  // namespace

void copy(const Context& context, ConstView x, View out) {
  const Check check("copy");
  check_output(check, x, out);
  copy_elements(context, elementwise::broadcast(check, "x", x, out.shape()), out);
}

void transpose(const Context& context, ConstView x, std::span<const int64_t> order, View out) {
  const Check check("transpose");
  check_output(check, x, out);
  Dims axes;
  unsigned seen = 0;
  for (const int64_t axis : order) {
    axes.push_back(elementwise::checked_axis(check, axis, x.rank()));
    seen |= 1U << axes[axes.rank() - 1];
  }
  check.that(axes.rank() == x.rank() && seen + 1 == 1U << x.rank(),
             "order must name each of {} axes once, got {}", x.rank(), Dims(order));
  check.shape("out", out, permuted(x, axes).shape());
  copy_elements(context, permuted(x, axes), out);
}

void pad(const Context& context, ConstView x, const Dims& before, ConstView value, View out) {
  const Check check("pad");
  check_output(check, x, out);
  check.dtype("value", value, x.dtype());
  check.that(value.elements() == 1, "value must have one element, got shape {}", value.shape());
  bool fits = before.rank() == x.rank() && out.rank() == x.rank();
  for (int axis = 0; fits && axis < x.rank(); ++axis)
    fits = before[axis] >= 0 && before[axis] <= out.size(axis) - x.size(axis);
  check.that(fits, "x of shape {} does not fit at {} in {}", x.shape(), before, out.shape());
  if (out.elements() == 0) return;

  const ConstView element(value.data(), value.dtype(), Dims());
  for (const int64_t position : memory_order(out)) {
    const auto axis = static_cast<int>(position);
    const int64_t end = before[axis] + x.size(axis);
    copy(context, element, slice(out, axis, 0, before[axis]));
    copy(context, element, slice(out, axis, end, out.size(axis) - end));
    out = slice(out, axis, before[axis], x.size(axis));
  }
  copy_elements(context, x, out);
}

}  // namespace opsmith
