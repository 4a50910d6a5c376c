#pragma once

#include <algorithm>
#include <cmath>

#include "opsmith/scaled_view.h"
#include "support/testing.h"

namespace opsmith::test {

inline DType any_real_dtype(Random& random) {
  return random.pick({DType::float32, DType::float16, DType::bfloat16, DType::int8, DType::uint8});
}

/// Floats from -4 to 4, or codes for about that range.
struct Reals {
  Reals(Random& random, DType dtype, const Dims& shape) {
    const double first = dtype == DType::int8 ? -128 : 0;
    coded = size_of(dtype) == 1;
    array = coded ? random.uniform(dtype, shape, first, first + 255)
                  : random.uniform(dtype, shape, -4, 4);
    if (coded)
      quantization = {random.pick({0.03F, 0.041F}),
                      static_cast<int64_t>(first) + random.pick({100, 128})};
  }

  ScaledView view() const { return {array, quantization}; }
  double operator[](int64_t i) const {
    return (array.get(i) - static_cast<double>(quantization.zero_point)) * quantization.scale;
  }

  /// Whether element i is `exact`, give or take `slack`, rounded to this type.
  ::testing::AssertionResult holds(int64_t i, double exact, double slack = 2e-6) const {
    if (coded) {
      const auto first =
          static_cast<double>((array.dtype() == DType::int8 ? -128 : 0) - quantization.zero_point);
      exact = std::clamp(exact, first * quantization.scale, (first + 255) * quantization.scale);
    }
    const double rounding = coded ? 0.501 * quantization.scale
                                  : (unit_roundoff(array.dtype()) + 4e-7) * std::abs(exact);
    if (std::abs((*this)[i] - exact) <= rounding + slack) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << name_of(array.dtype()) << " element " << i << " is "
                                         << (*this)[i] << ", not " << exact;
  }

  Array array;
  Quantization quantization;
  bool coded;
};

}  // namespace opsmith::test
