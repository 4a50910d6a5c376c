#pragma once

// NEON on Armv7. Its arithmetic takes subnormal floats as zero, so g++ uses it for floats only
// where an intrinsic asks. It has no division, square root or float64: those go lane by lane.

#include "simd/arm.h"

namespace opsmith::simd {

template <class V>
struct Armv7Base : NeonBase<V> {
  using Float = typename NeonBase<V>::Float;
  using Bits = typename NeonBase<V>::Bits;
  static constexpr int registers = 16;

  OPSMITH_INLINE static Float add(Float a, Float b) { return vaddq_f32(a, b); }
  OPSMITH_INLINE static Float sub(Float a, Float b) { return vsubq_f32(a, b); }
  OPSMITH_INLINE static Float mul(Float a, Float b) { return vmulq_f32(a, b); }
  OPSMITH_INLINE static Float fma(Float a, Float b, Float c) { return vmlaq_f32(c, a, b); }
  OPSMITH_INLINE static Float convert(Bits a) { return vcvtq_f32_s32(int32x4_t(a)); }
  OPSMITH_INLINE static Bits truncate(Float a) { return Bits(vcvtq_s32_f32(a)); }
  // Given `a >> count` for a count that is not constant, g++ 12 can shift by an unset register.
  OPSMITH_INLINE static Bits shift_right(Bits a, int count) {
    return __builtin_constant_p(count) ? a >> count : Bits(vshlq_u32(a, vdupq_n_s32(-count)));
  }
  OPSMITH_INLINE static Bits shift_right_signed(Bits a, int count) {
    return __builtin_constant_p(count) ? Bits(int32x4_t(a) >> count)
                                       : Bits(vshlq_s32(int32x4_t(a), vdupq_n_s32(-count)));
  }
  OPSMITH_INLINE static Bits look_up_bytes(const uint8_t* table, Bits index) {
    const uint8x8x2_t entries{{vld1_u8(table), vld1_u8(table + 8)}};
    const auto kept = uint8x16_t(index & 0x8f8f8f8f);
    return Bits(
        vcombine_u8(vtbl2_u8(entries, vget_low_u8(kept)), vtbl2_u8(entries, vget_high_u8(kept))));
  }

  // Widening multiply-adds take half a vector each, so both operands are first sorted into their
  // even and their odd elements. A tile sorts each of its rows and columns once.
  OPSMITH_INLINE static Bits add_half_pairs(Bits sums, Bits a, Bits b) {
    const int16x8_t x = evens_then_odds(int16x8_t(a)), y = evens_then_odds(int16x8_t(b));
    const int32x4_t even = vmlal_s16(int32x4_t(sums), vget_low_s16(x), vget_low_s16(y));
    return pinned(Bits(vmlal_s16(even, vget_high_s16(x), vget_high_s16(y))));
  }
  OPSMITH_INLINE static Bits add_nibble_pairs(Bits sums, Bits u, Bits s) {
    const int8x16_t x = evens_then_odds(int8x16_t(u)), y = evens_then_odds(int8x16_t(s));
    const int16x8_t even = vmlal_s8(int16x8_t(sums), vget_low_s8(x), vget_low_s8(y));
    return pinned(Bits(vmlal_s8(even, vget_high_s8(x), vget_high_s8(y))));
  }

  OPSMITH_INLINE static Bits less(Float a, Float b) { return vcltq_f32(a, b); }
  OPSMITH_INLINE static auto add_double_products(auto sums, auto a, auto b) { return sums + a * b; }
  OPSMITH_INLINE static auto pinned(auto sums) {
    asm volatile("" : "+w"(sums));
    return sums;
  }

 private:
  OPSMITH_INLINE static int16x8_t evens_then_odds(int16x8_t a) {
    asm("vuzp.16 %e0, %f0" : "+w"(a));
    return a;
  }
  OPSMITH_INLINE static int8x16_t evens_then_odds(int8x16_t a) {
    asm("vuzp.8 %e0, %f0" : "+w"(a));
    return a;
  }
};

struct Neon : Armv7Base<Neon> {};

#ifdef __ARM_FEATURE_FMA
/// With VFPv4, which converts float16 and fuses multiply-adds.
struct NeonFp16 : Armv7Base<NeonFp16> {
  OPSMITH_INLINE static Float fma(Float a, Float b, Float c) { return vfmaq_f32(c, a, b); }
  OPSMITH_INLINE static Float from_float16(Bits half) {
    return vcvt_f32_f16(float16x4_t(vmovn_u32(half)));
  }
  OPSMITH_INLINE static Bits to_float16(Float a) { return vmovl_u16(uint16x4_t(vcvt_f16_f32(a))); }
};
#endif

}  // namespace opsmith::simd
