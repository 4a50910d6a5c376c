#pragma once

#include <cstdint>
#include <type_traits>

#include "base/arithmetic.h"
#include "base/inline.h"
#include "opsmith/dtype.h"

namespace opsmith {

/// A row's Philox stream holds a random byte per column for each of these arrays in turn.
enum class NoisyArray : uint8_t { weights, momentum, squares };
inline constexpr int64_t noisy_arrays = 3;

/// The 16-byte Philox blocks that one array's row takes.
OPSMITH_INLINE int64_t noise_blocks(int64_t width) { return divide_up(width, 16); }

OPSMITH_INLINE int64_t first_noise_block(NoisyArray array, int64_t width) {
  return static_cast<int64_t>(array) * noise_blocks(width);
}

/// Adds to the magnitude of `value` a uniform fraction of one unit in Element's last place, so
/// that rounding toward zero is unbiased. Each lane of `random` holds 16 random bits.
template <class V, class Element, class Float, class Bits>
OPSMITH_INLINE Float add_rounding_noise(Float value, Bits random) {
  constexpr bool is_float16 = std::is_same_v<Element, Float16>;
  constexpr int dropped_bits = is_float16 ? 13 : 16;
  // The spacing of float16 stops shrinking at 2^-14, and small weights do live below that: noise
  // that kept shrinking would drag them to zero. For bfloat16 this only keeps the step a number.
  constexpr uint32_t least_exponent = is_float16 ? 127 - 14 : 23;
  const Bits bits = V::as_bits(value);
  const Bits exponent =
      V::max_bits(V::bit_and(bits, V::splat_bits(0x7f800000)), V::splat_bits(least_exponent << 23));
  const Bits step = V::bit_xor(V::sub_bits(exponent, V::splat_bits(23U << 23)),
                               V::bit_and(bits, V::splat_bits(0x80000000)));
  if constexpr (dropped_bits < 16) random = V::shift_right(random, 16 - dropped_bits);
  return V::fma(V::convert(random), V::as_float(step), value);
}

}  // namespace opsmith
