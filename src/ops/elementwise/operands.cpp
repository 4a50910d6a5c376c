#include "ops/elementwise/operands.h"

#include <cmath>

namespace opsmith::ops::elementwise {

RealFormat checked_format(const Check& check, std::string_view name, const ConstScaledView& view) {
  const auto [scale, zero_point] = view.quantization;
  check.that(view.present(), "{} is missing", name);
  if (is_kernel_float(view.dtype())) {
    check.that(scale == 1 && zero_point == 0, "{} is {}, which takes no scale or zero point", name,
               view.dtype());
    return {view.dtype()};
  }
  check.that(is_code(view.dtype()), "{} must be float32, float16, bfloat16, int8 or uint8, got {}",
             name, view.dtype());
  check.code(name, view.dtype(), "a zero point", zero_point);
  check.that(scale > 0 && std::isnormal(scale),
             "the scale of {} must be positive and normal, got {}", name, scale);
  return {view.dtype(), scale,
          static_cast<int32_t>(zero_point) + (view.dtype() == DType::int8 ? 128 : 0)};
}

void check_alike(const Check& check, std::string_view name, const ConstView& view,
                 const ConstView& out) {
  check.that(view.dtype() == out.dtype() || (is_code(view.dtype()) && is_code(out.dtype())),
             "{} is {}, but the output is {}", name, view.dtype(), out.dtype());
}

ConstView broadcast(const Check& check, std::string_view name, const ConstView& view,
                    const Dims& shape) {
  check.that(view.present(), "{} is missing", name);
  const int lacking = shape.rank() - view.rank();
  bool fits = lacking >= 0;
  Dims strides;
  for (int axis = 0; fits && axis < shape.rank(); ++axis) {
    const bool repeats = axis < lacking || view.size(axis - lacking) == 1;
    fits = repeats || view.size(axis - lacking) == shape[axis];
    strides.push_back(repeats ? 0 : view.stride(axis - lacking));
  }
  check.that(fits, "{} has shape {}, which does not broadcast to {}", name, view.shape(), shape);
  return {view.data(), view.dtype(), shape, strides};
}

int checked_axis(const Check& check, int64_t axis, int rank) {
  check.that(axis >= -rank && axis < rank, "there is no axis {} among {}", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

}  // namespace opsmith::ops::elementwise
