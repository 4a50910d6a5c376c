#pragma once

// AVX-512 with VNNI and BF16.

#include "simd/avx512vnni.h"

namespace opsmith::simd {

struct Avx512Bf16 : Avx512Vnni {
  // This is assembly for the reason given in x86.h. The instruction takes subnormals as zero.
  OPSMITH_INLINE static Float add_bfloat16_pairs(Float sums, Bits a, Bits b) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
};

}  // namespace opsmith::simd
