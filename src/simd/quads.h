#pragma once

#include <cstdint>

namespace opsmith::simd {

/// Which one instruction a level has for adding the products of four bytes to a lane.
enum class Quads : uint8_t {
  none,
  mixed,      ///< Unsigned times signed, as on x86.
  all_signed  ///< As on Arm.
};

template <class V>
inline constexpr bool has_quads = V::quads != Quads::none;

template <class V>
concept has_small_quads = requires(typename V::Bits a) { V::add_small_quads(a, a, a); };

template <class V>
concept has_signed_byte_pairs = V::signed_byte_pairs;

/// What to exclusive-or four unsigned bytes with for `add_byte_quads`. If it is not zero, they
/// then count 128 less.
template <class V>
inline constexpr uint32_t quad_flip = V::quads == Quads::all_signed ? 0x80808080 : 0;

}  // namespace opsmith::simd
