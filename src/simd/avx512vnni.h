#pragma once

// The interface of portable.h for AVX-512 with VNNI.

#include "simd/avx512.h"

namespace opsmith::simd {

struct Avx512Vnni : Avx512 {
  static constexpr Quads quads = Quads::mixed;
  // As assembly, for the reason given in x86.h.
  OPSMITH_INLINE static Bits add_byte_quads(Bits sums, Bits u, Bits s) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(u), "v"(s));
    return sums;
  }
};

}  // namespace opsmith::simd
