#pragma once

// SSE2, which every x86-64 CPU has.

#include "simd/generic.h"
#include "simd/x86.h"

namespace opsmith::simd {

template <class V>
struct Sse2Base : Generic<V, 4> {
  using Float = typename Generic<V, 4>::Float;
  using Bits = typename Generic<V, 4>::Bits;
  static constexpr int registers = 16;

  OPSMITH_INLINE static void stream(float* to, Float a) { _mm_stream_ps(to, a); }
  OPSMITH_INLINE static void finish_streams() { _mm_sfence(); }
  OPSMITH_INLINE static Float min(Float a, Float b) { return _mm_min_ps(a, b); }
  OPSMITH_INLINE static Float max(Float a, Float b) { return _mm_max_ps(a, b); }
  OPSMITH_INLINE static Float sqrt(Float a) { return _mm_sqrt_ps(a); }
  OPSMITH_INLINE static Bits round(Float a) { return Bits(_mm_cvtps_epi32(a)); }
  OPSMITH_INLINE static void mul_wide(Bits a, uint32_t factor, Bits& high, Bits& low) {
    using Words = Wide<uint32_t, 4>;
    const auto factors = __m128i(V::splat_bits(factor));
    const auto first = Bits(_mm_mul_epu32(__m128i(Words::zip<0>(a, a)), factors));
    const auto second = Bits(_mm_mul_epu32(__m128i(Words::zip<1>(a, a)), factors));
    high = Words::unzip<1>(first, second);
    low = Words::unzip<0>(first, second);
  }
  OPSMITH_INLINE static Bits add_half_pairs(Bits sums, Bits a, Bits b) {
    return pinned(sums + Bits(_mm_madd_epi16(__m128i(a), __m128i(b))));
  }

  template <class T>
  OPSMITH_INLINE static Bits load_widened(const T* from) {
    const __m128i zero{};
    return Bits(_mm_unpacklo_epi16(
        sizeof(T) == 2 ? _mm_loadu_si64(from) : _mm_unpacklo_epi8(load_word(from), zero), zero));
  }
  OPSMITH_INLINE static void store_narrowed(uint16_t* to, Bits a) {
    // The only pack is a signed one.
    const auto extended = __m128i(V::shift_right_signed(a << 16, 16));
    _mm_storeu_si64(to, _mm_packs_epi32(extended, extended));
  }
  OPSMITH_INLINE static void store_narrowed(uint8_t* to, Bits a) {
    const __m128i halves = _mm_packs_epi32(__m128i(a), __m128i(a));
    write_unaligned(to, _mm_cvtsi128_si32(_mm_packus_epi16(halves, halves)));
  }
  /// Lanes cannot shift by different counts, but they can multiply.
  template <int bits>
  OPSMITH_INLINE static Bits spread_codes(uint32_t word) {
    const Bits to_top{0x10000 >> bits, 0x10000 >> 2 * bits, 0x10000 >> 3 * bits,
                      0x10000 >> 4 * bits};
    return Bits(_mm_mullo_epi16(__m128i(V::splat_bits(word)), __m128i(to_top))) >> (16 - bits);
  }
  OPSMITH_INLINE static auto pinned(auto sums) {
    asm volatile("" : "+x"(sums));
    return sums;
  }

 protected:
  OPSMITH_INLINE static __m128i load_word(const void* from) {
    return _mm_cvtsi32_si128(read_unaligned<int32_t>(from));
  }
};

struct Sse2 : Sse2Base<Sse2> {};

}  // namespace opsmith::simd
