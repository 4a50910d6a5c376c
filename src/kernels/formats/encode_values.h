#pragma once

// Floats to the codes of number_formats.h.

#include <cstdint>

#include "base/half.h"
#include "formats/minifloat.h"
#include "kernels/formats/kernels.h"
#include "kernels/formats/store_row.h"

namespace opsmith::OPSMITH_TARGET {

OPSMITH_INLINE uint8_t hifloat8_code(float value, bool saturate) {
  const uint32_t sign = bits_of(value) >> 31 << 7;
  uint32_t bits = bits_of(value) & 0x7fffffff;
  if (bits > 0x7f800000) return 0x80;
  if (bits >= bits_of(40960)) return sign | (saturate ? 0x6e : 0x6f);
  if (bits < bits_of(0x1p-23F)) return 0;
  const auto mantissa_bits = [](int exponent) OPSMITH_INLINE_LAMBDA {
    const int size = exponent < 0 ? -exponent : exponent;
    return size > 15 ? 0 : size > 7 ? 1 : size > 3 ? 2 : 3;
  };
  // Half a step, then truncation: ties go away from zero.
  const int dropped = 23 - mantissa_bits(static_cast<int>(bits >> 23) - 127);
  bits = (bits + (1U << (dropped - 1))) >> dropped << dropped;
  const int exponent = static_cast<int>(bits >> 23) - 127;
  if (exponent < -15) return sign | (exponent < -22 ? 1 : exponent + 23);
  const int width = mantissa_bits(exponent);
  const uint32_t mantissa = (bits & 0x7fffff) >> (23 - width);
  if (exponent == 0) return sign | 8 | mantissa;
  const int size = exponent < 0 ? -exponent : exponent;
  const int leading = size > 7 ? 8 : size > 3 ? 4 : size > 1 ? 2 : 1;
  const int prefix = size > 7 ? 0x60 : size > 3 ? 0x40 : size > 1 ? 0x20 : 0x10;
  return sign | prefix | (exponent < 0 ? size : size - leading) << width | mantissa;
}

template <class V, int bits>
OPSMITH_INLINE void encode_integers(const float* values, int64_t count, bool is_signed,
                                    std::byte* out) {
  const float low = is_signed ? -(1 << (bits - 1)) : 0;
  store_row<V, bits>(values, count, out, [&](auto x) OPSMITH_INLINE_LAMBDA {
    const auto clamped = V::min(V::max(x, V::splat(low)), V::splat(low + (1 << bits) - 1));
    return V::bit_and(V::round(clamped), V::splat_bits((1 << bits) - 1));
  });
}

template <class V>
void encode_values(const float* values, int64_t count, NumberFormat format, bool saturate,
                   std::byte* out) {
  auto* codes = reinterpret_cast<uint8_t*>(out);
  switch (format) {
    case NumberFormat::int8:
    case NumberFormat::uint8:
      return encode_integers<V, 8>(values, count, format == NumberFormat::int8, out);
    case NumberFormat::int4:
    case NumberFormat::uint4:
      return encode_integers<V, 4>(values, count, format == NumberFormat::int4, out);
    case NumberFormat::fp4_e2m1:
      return store_row<V, 4>(values, count, out, [](auto x) OPSMITH_INLINE_LAMBDA {
        return encode_minifloat<V>({4, 1, 1, 7}, x);
      });
    case NumberFormat::hifloat8:
      for (int64_t i = 0; i < count; ++i) codes[i] = hifloat8_code(values[i], saturate);
      return;
    default: {
      // The code after the largest finite one is NaN in e4m3 and infinity in e5m2, so overflowing
      // is saturating to it.
      const uint32_t beyond = saturate ? 0 : 1;
      const Minifloat fp8 = format == NumberFormat::fp8_e4m3 ? Minifloat{8, 3, 7, 0x7e + beyond}
                                                             : Minifloat{8, 2, 15, 0x7b + beyond};
      store_row<V, 8>(values, count, out,
                      [&](auto x) OPSMITH_INLINE_LAMBDA { return encode_minifloat<V>(fp8, x); });
      for (int64_t i = 0; i < count; ++i) codes[i] |= __builtin_isnan(values[i]) ? 0x7f : 0;
    }
  }
}

template <class V, class Element>
OPSMITH_INLINE void widen_range_of(const Element* values, int64_t count, float& low, float& high) {
  auto least = V::splat(low);
  auto greatest = V::splat(high);
  auto poison = V::splat(0.0F);
  simd::for_each_vector<V>(count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
    const auto x = V::load(values + i, rest...);
    least = V::min(x, least);
    greatest = V::max(x, greatest);
    poison = V::as_float(V::bit_or(V::as_bits(poison), V::as_bits(V::sub(x, x))));
  });
  low = V::least(least) + V::sum(poison);
  high = V::greatest(greatest) + V::sum(poison);
}

template <class V, class Element>
void quantize_row_of(const Element* values, int64_t count, int8_t* codes, float* scale,
                     int32_t* zero_point) {
  float low = 0;
  float high = 0;
  widen_range_of<V>(values, count, low, high);
  if (low != low) {
    __builtin_memset(codes, 0, count);
    *scale = low;
    *zero_point = 0;
    return;
  }
  // Halved, so that the range cannot overflow, and bounded, so that neither can its inverse.
  const float exact = low == high ? 1 : 127.5F / (high / 2 - low / 2);
  const float ratio = exact < 0x1p126F ? exact : 0x1p126F;
  const float from_low = -128 - low * ratio;
  const float from_high = 127 - high * ratio;
  const float zero = (-128 + low * ratio) + (127 + high * ratio) > 0 ? from_low : from_high;
  *zero_point = static_cast<int32_t>(__builtin_rintf(zero < -128 ? -128 : zero > 127 ? 127 : zero));
  *scale = 1 / ratio;
  float factor = 1 / *scale;
  // XNNPACK multiplies float16 rows by a float16 factor, which is kept here wherever there is one.
  if (dtype_of<Element>() == DType::float16 && ratio <= 65504)
    factor = to_float(from_float<Float16>(ratio));
  const auto least = V::splat(static_cast<float>(-128 - *zero_point));
  const auto greatest = V::splat(static_cast<float>(127 - *zero_point));
  const auto shift = V::splat_bits(*zero_point);
  store_row<V, 8>(
      values, count, reinterpret_cast<std::byte*>(codes), [&](auto x) OPSMITH_INLINE_LAMBDA {
        const auto code = V::round(V::clamp(V::mul(x, V::splat(factor)), least, greatest));
        return V::bit_and(V::add_bits(code, shift), V::splat_bits(255));
      });
}

}  // namespace opsmith::OPSMITH_TARGET
