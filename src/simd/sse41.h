#pragma once

// SSE4.1, with SSSE3's byte shuffle and byte products.

#include "simd/sse2.h"

namespace opsmith::simd {

struct Sse41 : Sse2Base<Sse41> {
  template <Toward direction>
  OPSMITH_INLINE static Float whole(Float a) {
    return _mm_round_ps(a, static_cast<int>(direction) | _MM_FROUND_NO_EXC);
  }
  OPSMITH_INLINE static Bits look_up_bytes(const uint8_t* table, Bits index) {
    return Bits(_mm_shuffle_epi8(read_unaligned<__m128i>(table), __m128i(index)));
  }
  OPSMITH_INLINE static Bits add_byte_pairs(Bits sums, Bits u, Bits s) {
    return pinned(Bits(_mm_add_epi16(__m128i(sums), _mm_maddubs_epi16(__m128i(u), __m128i(s)))));
  }
  OPSMITH_INLINE static Bits add_small_quads(Bits sums, Bits u, Bits s) {
    return add_half_pairs(sums, Bits(_mm_maddubs_epi16(__m128i(u), __m128i(s))),
                          splat_bits(0x10001));
  }

  OPSMITH_INLINE static Bits select(Bits mask, Bits then, Bits otherwise) {
    return Bits(_mm_blendv_epi8(__m128i(otherwise), __m128i(then), __m128i(mask)));
  }
  template <class T>
  OPSMITH_INLINE static Bits load_widened(const T* from) {
    return Bits(sizeof(T) == 2 ? _mm_cvtepu16_epi32(_mm_loadu_si64(from))
                               : _mm_cvtepu8_epi32(load_word(from)));
  }
};

}  // namespace opsmith::simd
