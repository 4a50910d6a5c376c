#pragma once

// Pieces that the x86 levels share.

// g++ 12 warns about the deliberately undefined vectors inside its own intrinsics (bug 105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

#include "base/inline.h"

namespace opsmith::simd::x86 {

// The sums of a matrix tile fill nearly every register. Given intrinsics, g++ 12 reorders their
// updates and moves them from register to register until some spill, so these are assembly.

OPSMITH_INLINE auto add_float_products(auto sums, auto a, auto b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
OPSMITH_INLINE auto add_double_products(auto sums, auto a, auto b) {
  asm volatile("vfmadd231pd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
OPSMITH_INLINE auto add_byte_pairs(auto sums, auto u, auto s) {
  decltype(sums) products;
  asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
               : "+v"(sums), "=&v"(products)
               : "v"(u), "v"(s));
  return sums;
}
OPSMITH_INLINE auto byte_pairs(auto u, auto s) {
  decltype(u) products;
  asm volatile("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(u), "v"(s));
  return products;
}
OPSMITH_INLINE auto add_small_quads(auto sums, auto u, auto s, auto ones) {
  decltype(sums) products;
  asm volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
               : "+v"(sums), "=&v"(products)
               : "v"(u), "v"(s), "v"(ones));
  return sums;
}
OPSMITH_INLINE auto add_half_pairs(auto sums, auto a, auto b) {
  decltype(sums) products;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
               : "+v"(sums), "=&v"(products)
               : "v"(a), "v"(b));
  return sums;
}

/// Packs sixteen codes, one to a byte, into the first 2 * `bits` bytes.
template <int bits>
OPSMITH_INLINE __m128i pack_codes(__m128i codes) {
  if constexpr (bits == 8) {
    return codes;
  } else {
    const __m128i pairs = _mm_maddubs_epi16(codes, _mm_set1_epi16(1 | 256 << bits));
    return pack_codes<2 * bits>(_mm_packus_epi16(pairs, pairs));
  }
}

/// Stores up to 16 bytes by pieces, because a masked store is microcoded on Zen 1 to 3.
OPSMITH_INLINE void store_bytes(void* to, __m128i a, int64_t count) {
  if (count == 16) return _mm_storeu_si128(static_cast<__m128i*>(to), a);
  auto* next = static_cast<char*>(to);
  if ((count & 8) != 0) {
    _mm_storeu_si64(next, a);
    a = _mm_srli_si128(a, 8);
    next += 8;
  }
  if ((count & 4) != 0) {
    _mm_storeu_si32(next, a);
    a = _mm_srli_si128(a, 4);
    next += 4;
  }
  if ((count & 2) != 0) {
    _mm_storeu_si16(next, a);
    a = _mm_srli_si128(a, 2);
    next += 2;
  }
  if ((count & 1) != 0) *next = static_cast<char>(_mm_cvtsi128_si32(a));
}

}  // namespace opsmith::simd::x86
