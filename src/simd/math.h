#pragma once

// Small functions that any level builds from its own operations.

#include <cstdint>
#include <type_traits>

#include "base/inline.h"
#include "base/unaligned.h"

namespace opsmith::simd {

/// Which way to round. The values are x86's.
enum class Toward : uint8_t { nearest, below, above, zero };

/// A float, a double or a word for every lane of a tile's products. It is a splat, except on a
/// level whose products can take it from one lane.
template <class V, class T>
OPSMITH_INLINE auto load_factor(const T* from) {
  if constexpr (requires { V::load_factor(from); })
    return V::load_factor(from);
  else if constexpr (std::is_same_v<T, uint32_t>)
    return V::splat_bits(read_unaligned<T>(from));
  else
    return V::splat(read_unaligned<T>(from));
}

template <class V>
OPSMITH_INLINE auto abs(typename V::Float a) {
  return V::as_float(V::bit_and(V::as_bits(a), V::splat_bits(0x7fffffff)));
}

template <class V>
OPSMITH_INLINE auto with_sign_of(typename V::Float magnitude, typename V::Float a) {
  return V::as_float(V::bit_or(V::as_bits(abs<V>(magnitude)),
                               V::bit_and(V::as_bits(a), V::splat_bits(0x80000000))));
}

// One of the two orders gives a NaN operand back, and its bits keep the union a NaN.
template <class V>
OPSMITH_INLINE auto max_or_nan(typename V::Float a, typename V::Float b) {
  return V::as_float(V::bit_or(V::as_bits(V::max(a, b)), V::as_bits(V::max(b, a))));
}
template <class V>
OPSMITH_INLINE auto min_or_nan(typename V::Float a, typename V::Float b) {
  return V::as_float(V::bit_or(V::as_bits(V::min(a, b)), V::as_bits(V::min(b, a))));
}

/// The sum of each lane's two signed halves.
template <class V>
OPSMITH_INLINE auto sum_half_pairs(typename V::Bits a) {
  if constexpr (requires { V::half_pairs(a, a); })
    return V::half_pairs(a, V::splat_bits(0x10001));
  else
    return V::add_half_pairs(V::splat_bits(0), a, V::splat_bits(0x10001));
}

/// NaN where `a` is, and zero elsewhere.
template <class V>
OPSMITH_INLINE auto nan_or_zero(typename V::Float a) {
  return V::clamp(a, V::splat(0.0F), V::splat(0.0F));
}

/// Rounds to a whole number, for a level with no such instruction. From 2^23 on, all floats are.
template <class V, Toward direction>
OPSMITH_INLINE auto whole_by_shifting(typename V::Float a) {
  const auto shifter = V::splat(0x1p23F);
  const auto one = V::splat(1.0F);
  const auto size = abs<V>(a);
  auto near = V::if_less(size, shifter, V::sub(V::add(size, shifter), shifter), size);
  if (direction == Toward::zero) near = V::if_less(size, near, V::sub(near, one), near);
  near = with_sign_of<V>(near, a);
  if (direction == Toward::below) return V::if_less(a, near, V::sub(near, one), near);
  if (direction == Toward::above)
    return with_sign_of<V>(V::if_less(near, a, V::add(near, one), near), a);
  return near;
}

}  // namespace opsmith::simd
