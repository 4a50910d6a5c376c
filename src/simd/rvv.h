#pragma once

// RISC-V vectors 1.0, with clang. It turns a vector of fixed width into instructions with that
// `vl`, which are right on any core whose registers are at least so wide.

#include <riscv_vector.h>

#include "simd/generic.h"

namespace opsmith::simd {

template <int width>
struct Rvv : Generic<Rvv<width>, width> {
  using Base = Generic<Rvv, width>;
  using Float = typename Base::Float;
  using Bits = typename Base::Bits;
  static constexpr int registers = 32;

  OPSMITH_INLINE static Float sqrt(Float a) { return __builtin_elementwise_sqrt(a); }
  OPSMITH_INLINE static Float fma(Float a, Float b, Float c) {
    return __builtin_elementwise_fma(a, b, c);
  }
  // Rounds and then steps back, because qemu 7 aborts on the instruction that truncates.
  OPSMITH_INLINE static Bits truncate(Float a) {
    const Bits nearest = Base::truncate(__builtin_elementwise_rint(a));
    const Bits too_far = Base::less(abs<Rvv>(a), abs<Rvv>(Base::convert(nearest)));
    return nearest - (too_far & (Base::shift_right_signed(nearest, 31) | 1));
  }
  // Intrinsics take only scalable types, which these vectors reach through memory.
  OPSMITH_INLINE static Bits look_up_bytes(const uint8_t* table, Bits index) {
    constexpr size_t count = sizeof index;
    auto* bytes = reinterpret_cast<uint8_t*>(&index);
    const Bits kept = Base::template as<uint32_t>(Base::template as<int8_t>(index) >= 0);
    index &= 0x0f0f0f0f;
    __riscv_vse8(
        bytes,
        __riscv_vrgather(__riscv_vle8_v_u8m1(table, 16), __riscv_vle8_v_u8m1(bytes, count), count),
        count);
    return index & kept;
  }

  OPSMITH_INLINE static auto add_double_products(auto sums, auto a, auto b) {
    return __builtin_elementwise_fma(a, b, sums);
  }
};

}  // namespace opsmith::simd
