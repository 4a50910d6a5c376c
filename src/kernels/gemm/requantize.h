#pragma once

#include <cstdint>

#include "base/inline.h"

namespace opsmith::OPSMITH_TARGET {

/// Scales int32 sums to codes from number `first` on, in float32. `min` and `max` are codes.
template <class V>
OPSMITH_INLINE void store_requantized(uint8_t* codes, int64_t first, typename V::Bits sums,
                                      typename V::Float scales, float min, float max,
                                      int32_t zero_point, auto... rest) {
  const auto zero = static_cast<float>(zero_point);
  const auto steps = V::round(
      V::clamp(V::mul(V::convert(sums), scales), V::splat(min - zero), V::splat(max - zero)));
  V::template store_codes<8>(
      codes, first, V::bit_and(V::add_bits(steps, V::splat_bits(zero_point)), V::splat_bits(255)),
      rest...);
}

}  // namespace opsmith::OPSMITH_TARGET
