#pragma once

// Floats of eight bits or fewer: a sign, an exponent and a mantissa, with subnormals. No float32
// subnormal is formed on the way, since those are slow on Intel and zero under flush-to-zero.

#include <cstdint>

#include "base/half.h"
#include "base/inline.h"

namespace opsmith {

struct Minifloat {
  int bits;
  int mantissa_bits;
  int bias;
  uint32_t largest_code;

  /// The float32 bits of the smallest normal value.
  OPSMITH_INLINE uint32_t least_normal() const { return (128U - bias) << 23; }
  /// A normal code's magnitude, shifted into place, plus this is its float32.
  OPSMITH_INLINE uint32_t rebias() const { return (127U - bias) << 23; }
  /// Takes the code as a finite number.
  OPSMITH_INLINE float value(int code) const {
    const int magnitude = code % (1 << (bits - 1));
    const int exponent = magnitude >> mantissa_bits;
    const int significand =
        magnitude % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
    const float size = __builtin_ldexpf(static_cast<float>(significand),
                                        (exponent > 0 ? exponent : 1) - bias - mantissa_bits);
    return magnitude == code ? size : -size;
  }
  OPSMITH_INLINE float largest() const {
    return float_from_bits((largest_code << (23 - mantissa_bits)) + rebias());
  }
};

/// Takes every code as a finite number.
template <class V>
OPSMITH_INLINE auto decode_minifloat(const Minifloat& format, typename V::Bits codes) {
  const auto at_top = V::shift_left(codes, 32 - format.bits);
  const auto sign = V::bit_and(at_top, V::splat_bits(0x80000000));
  const auto fields =
      V::shift_right(V::bit_xor(at_top, sign), 9 - format.bits + format.mantissa_bits);
  const auto as_normal = V::as_float(V::add_bits(fields, V::splat_bits(format.rebias())));
  // Read as a normal number, a subnormal x gives (x + least normal) / 2. Undoing that lowers
  // subnormals and raises everything else, so the smaller of the two is right.
  const auto as_subnormal =
      V::fma(as_normal, V::splat(2.0F), V::splat(-float_from_bits(format.least_normal())));
  return V::as_float(V::bit_or(V::as_bits(V::min(as_normal, as_subnormal)), sign));
}

/// Rounds to nearest, ties to even, and saturates, at `limit` if that is lower. A NaN saturates
/// too.
template <class V>
OPSMITH_INLINE auto encode_minifloat(const Minifloat& format, typename V::Float values,
                                     float limit = __builtin_inff()) {
  const auto sign = V::bit_and(V::as_bits(values), V::splat_bits(0x80000000));
  const auto magnitude = V::min(V::as_float(V::bit_xor(V::as_bits(values), sign)),
                                V::splat(limit < format.largest() ? limit : format.largest()));
  const auto least = V::splat_bits(format.least_normal());
  const auto binade =
      V::max_bits(V::bit_and(V::as_bits(magnitude), V::splat_bits(0x7f800000)), least);
  // Adding a number whose last place is the format's spacing in this binade does the rounding.
  const int dropped = 23 - format.mantissa_bits;
  const auto shifter = V::add_bits(binade, V::splat_bits(static_cast<uint32_t>(dropped) << 23));
  const auto steps = V::sub_bits(V::as_bits(V::add(magnitude, V::as_float(shifter))), shifter);
  const auto code = V::add_bits(V::shift_right(V::sub_bits(binade, least), dropped), steps);
  return V::bit_or(code, V::shift_right(sign, 32 - format.bits));
}

}  // namespace opsmith
