#pragma once

// Pieces that several formats' decoders share.

#include <cstdint>

#include "simd/loops.h"

namespace opsmith::formats {

template <class V>
OPSMITH_INLINE auto every_byte(uint32_t value) {
  return V::splat_bits(value * 0x01010101);
}

/// The first (`which` is 0) or second four codes of `CodeOrder::split_nibbles`, one to a byte.
template <class V>
OPSMITH_INLINE auto nibbles_of(typename V::Bits word, int which) {
  return V::bit_and(which == 0 ? word : V::shift_right(word, 4), every_byte<V>(15));
}

/// The same for `CodeOrder::split_planes`. The eight codes' other bits are the lowest of `highs`.
template <class V, int bits>
OPSMITH_INLINE auto planar_codes_of(typename V::Bits word, typename V::Bits highs, int which) {
  constexpr int extra = bits - 4;
  return V::bit_or(nibbles_of<V>(word, which), V::bit_and(V::shift_left(highs, 4 - which * extra),
                                                          every_byte<V>((1 << bits) - 16)));
}

/// Calls `emit(i, values)` for the signed integers of a word, from its low bits upward.
template <class V, int bits>
OPSMITH_INLINE void emit_integers(typename V::Bits word, const auto& emit) {
  simd::unrolled<32 / bits>([&](auto i) OPSMITH_INLINE_LAMBDA {
    emit(i, V::convert(V::shift_right_signed(V::shift_left(word, 32 - bits * (i + 1)), 32 - bits)));
  });
}

template <class V>
OPSMITH_INLINE void emit_bfloat16(typename V::Bits halves, int first, int step, const auto& emit) {
  emit(first, V::as_float(V::shift_left(halves, 16)));
  emit(first + step, V::as_float(V::bit_and(halves, V::splat_bits(0xffff0000))));
}

/// For `CodeOrder::float16_bytes`. `to_float16` turns the upper byte of each half into a float16.
template <class V>
OPSMITH_INLINE void emit_through_float16(typename V::Bits word, const auto& to_float16,
                                         const auto& emit) {
  simd::unrolled<2>([&](auto upper) OPSMITH_INLINE_LAMBDA {
    const auto halves = to_float16(upper == 0 ? V::shift_left(word, 8) : word);
    emit(2 * upper, V::template widen_halves<0>(halves));
    emit(2 * upper + 1, V::template widen_halves<1>(halves));
  });
}

}  // namespace opsmith::formats
