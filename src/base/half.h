#pragma once

// Scalar conversions between float32 and the 16-bit formats. They match the F16C instructions.

#include <cstdint>

#include "base/inline.h"
#include "opsmith/dtype.h"

namespace opsmith {

OPSMITH_INLINE uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
OPSMITH_INLINE float float_from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

OPSMITH_INLINE float to_float(float value) { return value; }
OPSMITH_INLINE float to_float(BFloat16 value) {
  return float_from_bits(uint32_t{value.bits} << 16);
}
OPSMITH_INLINE float to_float(Float16 value) {
  const uint32_t sign = (value.bits & 0x8000U) << 16;
  const uint32_t magnitude = value.bits & 0x7fffU;
  if (magnitude < 0x0400) {
    return float_from_bits(sign | bits_of(static_cast<float>(magnitude) * 0x1p-24F));
  }
  const uint32_t rebias = magnitude < 0x7c00 ? 127 - 15 : 255 - 31;
  return float_from_bits(sign | ((magnitude << 13) + (rebias << 23)));
}

enum class Rounding : uint8_t { nearest_even, toward_zero };

namespace detail {

template <Rounding rounding>
OPSMITH_INLINE uint32_t drop_bits(uint32_t value, uint32_t count) {
  if constexpr (rounding == Rounding::nearest_even) {
    value += (1U << (count - 1)) - 1 + ((value >> count) & 1);
  }
  return value >> count;
}

template <Rounding rounding>
OPSMITH_INLINE uint32_t float16_magnitude(uint32_t magnitude) {
  if (magnitude > 0x7f800000) return 0x7e00 | ((magnitude >> 13) & 0x3ff);
  if (magnitude == 0x7f800000) return 0x7c00;
  const uint32_t exponent = magnitude >> 23;
  if (exponent >= 127 + 16) return rounding == Rounding::nearest_even ? 0x7c00 : 0x7bff;
  if (exponent >= 127 - 14) return drop_bits<rounding>(magnitude - ((127U - 15) << 23), 13);
  if (exponent < 127 - 25) return 0;
  return drop_bits<rounding>((magnitude & 0x7fffff) | 0x800000, 126 - exponent);
}

}  // namespace detail

/// `value` as a float, Float16 or BFloat16. NaN stays NaN.
template <class T, Rounding rounding = Rounding::nearest_even>
OPSMITH_INLINE T from_float(float value) {
  const uint32_t bits = bits_of(value);
  const uint32_t magnitude = bits & 0x7fffffff;
  if constexpr (dtype_of<T>() == DType::float16) {
    return {static_cast<uint16_t>(((bits >> 16) & 0x8000) |
                                  detail::float16_magnitude<rounding>(magnitude))};
  } else if constexpr (dtype_of<T>() == DType::bfloat16) {
    return {static_cast<uint16_t>(magnitude > 0x7f800000 ? (bits >> 16) | 0x40
                                                         : detail::drop_bits<rounding>(bits, 16))};
  } else {
    return value;
  }
}

/// Calls `body(T{})` with the element type of `dtype`, which is float32, float16 or bfloat16.
template <class Body>
OPSMITH_INLINE auto with_float_type(DType dtype, const Body& body) {
  if (dtype == DType::float32) return body(float{});
  if (dtype == DType::float16) return body(Float16{});
  return body(BFloat16{});
}

}  // namespace opsmith
