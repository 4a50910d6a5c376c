#pragma once

// NEON on AArch64, and its extensions for 8-bit products.

#include "simd/arm.h"

namespace opsmith::simd {

struct Neon : NeonBase<Neon> {
  static constexpr int registers = 32;

  using NeonBase::load;
  using NeonBase::store;
  OPSMITH_INLINE static Float load(const Float16* from) {
    return vcvt_f32_f16(read_unaligned<float16x4_t>(from));
  }
  OPSMITH_INLINE static void store(Float16* to, Float a) { write_unaligned(to, vcvt_f16_f32(a)); }

  OPSMITH_INLINE static Float sqrt(Float a) { return vsqrtq_f32(a); }
  OPSMITH_INLINE static Float fma(Float a, Float b, Float c) { return vfmaq_f32(c, a, b); }
  template <Toward direction>
  OPSMITH_INLINE static Float whole(Float a) {
    return direction == Toward::nearest ? vrndnq_f32(a)
           : direction == Toward::below ? vrndmq_f32(a)
           : direction == Toward::above ? vrndpq_f32(a)
                                        : vrndq_f32(a);
  }
  OPSMITH_INLINE static Bits round(Float a) { return Bits(vcvtnq_s32_f32(a)); }
  template <int which>
  OPSMITH_INLINE static Float widen_halves(Bits a) {
    return which == 0 ? vcvt_f32_f16(vget_low_f16(float16x8_t(a)))
                      : vcvt_high_f32_f16(float16x8_t(a));
  }
  OPSMITH_INLINE static Bits look_up_bytes(const uint8_t* table, Bits index) {
    return Bits(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(index & 0x8f8f8f8f)));
  }

  using NeonBase::load_widened;
  OPSMITH_INLINE static Bits load_widened(const uint8_t* from) {
    return Bits(vqtbl1q_u8(uint8x16_t(vdupq_n_u32(read_unaligned<uint32_t>(from))),
                           uint8x16_t(Bits{0, 1, 2, 3} | 0xffffff00)));
  }
  OPSMITH_INLINE static Float from_float16(Bits half) {
    return vcvt_f32_f16(float16x4_t(vmovn_u32(half)));
  }
  OPSMITH_INLINE static Bits to_float16(Float a) { return vmovl_u16(uint16x4_t(vcvt_f16_f32(a))); }

  // Products take their left word from one lane: copying it to all would cost a tile a fifth of its
  // time. They are assembly, for the reason given in x86.h.

  template <class T>
  struct InOneLane {
    T value;
  };
  using Word = InOneLane<float>;
  template <class T>
  OPSMITH_INLINE static Word load_factor(const T* from) {
    return {read_unaligned<float>(from)};
  }

  using NeonBase::add_nibble_pairs;
  using NeonBase::add_products;
  OPSMITH_INLINE static Float add_products(Float sums, Word a, Float b) {
    asm volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sums) : "w"(b), "w"(a.value));
    return sums;
  }
  OPSMITH_INLINE static Bits add_half_pairs(Bits sums, Bits a, Bits b) {
    const auto x = int16x8_t(a), y = int16x8_t(b);
    return sums +
           Bits(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
  }
  OPSMITH_INLINE static Bits add_half_pairs(Bits sums, Bits a, Word b) {
    asm volatile(
        "smlal %0.4s, %1.4h, %2.h[0]\n\tsmlal2 %0.4s, %1.8h, %2.h[1]"
        : "+&w"(sums)
        : "w"(shuffled(a, uint8x16_t{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15})),
          "x"(b.value));
    return sums;
  }
  OPSMITH_INLINE static Bits add_nibble_pairs(Bits sums, Bits u, Word s) {
    asm volatile(
        "smlal %0.8h, %1.8b, %2.8b\n\tsmlal2 %0.8h, %1.16b, %2.16b"
        : "+&w"(sums)
        : "w"(shuffled(u, uint8x16_t{0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15})),
          "w"(shuffled(s.value, uint8x16_t{0, 2, 0, 2, 0, 2, 0, 2, 1, 3, 1, 3, 1, 3, 1, 3})));
    return sums;
  }

  struct Doubles : NeonBase::Doubles {
    OPSMITH_INLINE static InOneLane<double> load_factor(const double* from) { return {*from}; }
    OPSMITH_INLINE static Float add_products(Float sums, InOneLane<double> a, Float b) {
      asm volatile("fmla %0.2d, %1.2d, %2.d[0]" : "+w"(sums) : "w"(b), "w"(a.value));
      return sums;
    }
  };

 private:
  OPSMITH_INLINE static Bits shuffled(auto bytes, uint8x16_t order) {
    Bits result;
    asm("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(result) : "w"(bytes), "w"(order));
    return result;
  }
};

#ifdef __ARM_FEATURE_DOTPROD
struct NeonDot : Neon {
  static constexpr Quads quads = Quads::all_signed;
  OPSMITH_INLINE static Bits add_byte_quads(Bits sums, Bits a, Bits b) {
    asm volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
  }
  OPSMITH_INLINE static Bits add_byte_quads(Bits sums, Bits a, Word b) {
    asm volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(a), "w"(b.value));
    return sums;
  }
  OPSMITH_INLINE static Bits add_byte_quads(Bits sums, Word a, Bits b) {
    return add_byte_quads(sums, b, a);
  }
};
#endif

#ifdef __ARM_FEATURE_MATMUL_INT8
struct NeonI8mm : NeonDot {
  /// `sums` is a 2 x 2 matrix. The others hold eight signed bytes for each row and each column.
  OPSMITH_INLINE static Bits add_byte_matrices(Bits sums, Bits rows, Bits columns) {
    asm volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(columns));
    return sums;
  }
};
#endif

}  // namespace opsmith::simd
