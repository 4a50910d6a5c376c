#pragma once

// The NEON that AArch64 and Armv7 share.

#include <arm_neon.h>

#include "simd/generic.h"

namespace opsmith::simd {

template <class V>
struct NeonBase : Generic<V, 4> {
  using Float = typename Generic<V, 4>::Float;
  using Bits = typename Generic<V, 4>::Bits;

  /// `add_nibble_pairs` takes the bytes of both operands as signed.
  static constexpr bool signed_byte_pairs = true;

  OPSMITH_INLINE static void store_interleaved(uint32_t* to, Bits a, Bits b, Bits c, Bits d) {
    vst4q_u32(to, (uint32x4x4_t{{a, b, c, d}}));
  }
  OPSMITH_INLINE static void mul_wide(Bits a, uint32_t factor, Bits& high, Bits& low) {
    const auto first = Bits(vmull_n_u32(vget_low_u32(a), factor));
    const auto second = Bits(vmull_n_u32(vget_high_u32(a), factor));
    high = Wide<uint32_t, 4>::unzip<1>(first, second);
    low = Wide<uint32_t, 4>::unzip<0>(first, second);
  }

  OPSMITH_INLINE static Bits select(Bits mask, Bits then, Bits otherwise) {
    return vbslq_u32(mask, then, otherwise);
  }
  OPSMITH_INLINE static Bits load_widened(const uint16_t* from) {
    return vmovl_u16(read_unaligned<uint16x4_t>(from));
  }
  OPSMITH_INLINE static Bits load_widened(const uint8_t* from) {
    return vmovl_u16(vget_low_u16(vmovl_u8(uint8x8_t(vdup_n_u32(read_unaligned<uint32_t>(from))))));
  }
  OPSMITH_INLINE static void store_narrowed(uint16_t* to, Bits a) {
    write_unaligned(to, vmovn_u32(a));
  }
  OPSMITH_INLINE static void store_narrowed(uint8_t* to, Bits a) {
    write_unaligned(to, uint32x2_t(vmovn_u16(vcombine_u16(vmovn_u32(a), vmovn_u32(a))))[0]);
  }
};

}  // namespace opsmith::simd
