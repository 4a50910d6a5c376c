#pragma once

// AVX2 with AVX-VNNI.

#include "simd/avx2.h"

namespace opsmith::simd {

struct AvxVnni : Avx2 {
  static constexpr Quads quads = Quads::mixed;
  // As assembly, for the reason given in x86.h. Without the prefix it would need AVX-512.
  OPSMITH_INLINE static Bits add_byte_quads(Bits sums, Bits u, Bits s) {
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(u), "x"(s));
    return sums;
  }
};

}  // namespace opsmith::simd
