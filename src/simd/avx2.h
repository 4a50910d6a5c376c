#pragma once

// The interface of portable.h for AVX2 with FMA and F16C.

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/inline.h"
#include "base/unaligned.h"
#include "opsmith/dtype.h"
#include "simd/math.h"
#include "simd/quads.h"
#include "simd/x86.h"

namespace opsmith::simd {

struct Avx2 {
  using Float = __m256;
  using Bits = __m256i;

  OPSMITH_INLINE static constexpr int64_t lanes() { return 8; }

  OPSMITH_INLINE static Float load(const float* from) { return _mm256_loadu_ps(from); }
  OPSMITH_INLINE static Float load(const float* from, int64_t count) {
    return _mm256_maskload_ps(from, first_lanes(count));
  }
  OPSMITH_INLINE static Float load(const Float16* from, auto... count) {
    return _mm256_cvtph_ps(load_halves(from, count...));
  }
  OPSMITH_INLINE static Float load(const BFloat16* from, auto... count) {
    return as_float(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_halves(from, count...)), 16));
  }

  OPSMITH_INLINE static void store(float* to, Float a) { _mm256_storeu_ps(to, a); }
  OPSMITH_INLINE static void store(float* to, Float a, int64_t count) {
    x86::store_bytes(to, _mm256_castsi256_si128(as_bits(a)), count < 4 ? 4 * count : 16);
    if (count > 4)
      x86::store_bytes(to + 4, _mm256_extracti128_si256(as_bits(a), 1), 4 * (count - 4));
  }
  OPSMITH_INLINE static void store(Float16* to, Float a, auto... count) {
    store_halves(to, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT), count...);
  }
  OPSMITH_INLINE static void store(BFloat16* to, Float a, auto... count) {
    const Bits odd = bit_and(shift_right(as_bits(a), 16), splat_bits(1));
    const Bits rounded = _mm256_add_epi32(as_bits(a), _mm256_add_epi32(odd, splat_bits(0x7fff)));
    const Float quiet = _mm256_or_ps(a, as_float(splat_bits(0x400000)));
    const Float is_nan = _mm256_cmp_ps(a, a, _CMP_UNORD_Q);
    store_toward_zero(to, _mm256_blendv_ps(as_float(rounded), quiet, is_nan), count...);
  }
  OPSMITH_INLINE static void stream(float* to, Float a) { _mm256_stream_ps(to, a); }
  OPSMITH_INLINE static void finish_streams() { _mm_sfence(); }
  OPSMITH_INLINE static void store_toward_zero(Float16* to, Float a, auto... count) {
    store_halves(to, _mm256_cvtps_ph(a, _MM_FROUND_TO_ZERO), count...);
  }
  OPSMITH_INLINE static void store_toward_zero(BFloat16* to, Float a, auto... count) {
    const Bits upper = shift_right(as_bits(a), 16);
    store_halves(
        to, _mm_packus_epi32(_mm256_castsi256_si128(upper), _mm256_extracti128_si256(upper, 1)),
        count...);
  }

  OPSMITH_INLINE static Bits load_bits(const uint32_t* from) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  }
  OPSMITH_INLINE static void store_bits(uint32_t* to, Bits a) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), a);
  }
  template <int bits>
  OPSMITH_INLINE static Bits load_codes(const uint8_t* bytes, int64_t first) {
    bytes += (first * bits) >> 3;
    if constexpr (bits == 8) return spread_codes<8>(_mm_loadu_si64(bytes));
    if constexpr (bits == 2) return spread_codes<2>(_mm_set1_epi16(read_unaligned<int16_t>(bytes)));
    // As a float, so that the broadcast is part of the load.
    const Bits all = as_bits(_mm256_set1_ps(read_unaligned<float>(bytes)));
    return bit_and(_mm256_srlv_epi32(all, _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28)),
                   splat_bits(15));
  }
  template <int bits>
  OPSMITH_INLINE static Bits load_codes(const uint8_t* bytes, int64_t first, int64_t count) {
    return spread_codes<bits>(
        load_bytes(bytes + ((first * bits) >> 3), divide_up(count * bits, 8)));
  }
  template <int bits>
  OPSMITH_INLINE static void store_codes(uint8_t* bytes, int64_t first, Bits a, int64_t count = 8) {
    const __m128i words =
        _mm_packus_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256(a, 1));
    x86::store_bytes(bytes + ((first * bits) >> 3),
                     x86::pack_codes<bits>(_mm_packus_epi16(words, words)),
                     divide_up(count * bits, 8));
  }
  OPSMITH_INLINE static void store_low_bytes(std::byte* to, Bits a, Bits b) {
    // Each 16-byte half is left with its four bytes of `a`, and then its four of `b`.
    const Bits both = _mm256_shuffle_epi8(_mm256_blend_epi16(a, _mm256_slli_epi32(b, 16), 0xaa),
                                          _mm256_set1_epi64x(0x0e0a06020c080400));
    _mm_storeu_si128(
        reinterpret_cast<__m128i*>(to),
        _mm_unpacklo_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
  }
  OPSMITH_INLINE static Bits centred_pairs(const uint8_t* first, const uint8_t* second,
                                           uint8_t flip, int32_t zero) {
    const __m128i bytes = _mm_unpacklo_epi8(_mm_loadu_si64(first), _mm_loadu_si64(second));
    return _mm256_sub_epi16(
        _mm256_cvtepu8_epi16(_mm_xor_si128(bytes, _mm_set1_epi8(static_cast<char>(flip)))),
        _mm256_set1_epi16(static_cast<int16_t>(zero)));
  }
  OPSMITH_INLINE static Bits load_byte_pairs(const uint8_t* bytes, int64_t first) {
    const Bits pairs = _mm256_setr_epi8(1, 0, -1, -1, 0, 1, -1, -1, 3, 2, -1, -1, 2, 3, -1, -1,  //
                                        5, 4, -1, -1, 4, 5, -1, -1, 7, 6, -1, -1, 6, 7, -1, -1);
    return _mm256_shuffle_epi8(_mm256_broadcastq_epi64(_mm_loadu_si64(bytes + first)), pairs);
  }
  OPSMITH_INLINE static void store_interleaved(uint32_t* to, Bits a, Bits b, Bits c, Bits d) {
    const Bits ab01 = _mm256_unpacklo_epi32(a, b);
    const Bits ab23 = _mm256_unpackhi_epi32(a, b);
    const Bits cd01 = _mm256_unpacklo_epi32(c, d);
    const Bits cd23 = _mm256_unpackhi_epi32(c, d);
    auto* out = reinterpret_cast<__m128i*>(to);
    _mm256_storeu2_m128i(out + 4, out + 0, _mm256_unpacklo_epi64(ab01, cd01));
    _mm256_storeu2_m128i(out + 5, out + 1, _mm256_unpackhi_epi64(ab01, cd01));
    _mm256_storeu2_m128i(out + 6, out + 2, _mm256_unpacklo_epi64(ab23, cd23));
    _mm256_storeu2_m128i(out + 7, out + 3, _mm256_unpackhi_epi64(ab23, cd23));
  }

  OPSMITH_INLINE static Float splat(float value) { return _mm256_set1_ps(value); }
  OPSMITH_INLINE static Float splat(Float16 value) {
    return _mm256_cvtph_ps(_mm_set1_epi16(static_cast<int16_t>(value.bits)));
  }
  OPSMITH_INLINE static Float sub(Float a, Float b) { return _mm256_sub_ps(a, b); }
  OPSMITH_INLINE static Float min(Float a, Float b) { return _mm256_min_ps(a, b); }
  OPSMITH_INLINE static Float max(Float a, Float b) { return _mm256_max_ps(a, b); }
  OPSMITH_INLINE static Float first_from(Float a, int64_t count, Float b) {
    return _mm256_blendv_ps(b, a, as_float(first_lanes(count)));
  }
  OPSMITH_INLINE static Float add(Float a, Float b) { return _mm256_add_ps(a, b); }
  OPSMITH_INLINE static Float mul(Float a, Float b) { return _mm256_mul_ps(a, b); }
  OPSMITH_INLINE static Float div(Float a, Float b) { return _mm256_div_ps(a, b); }
  OPSMITH_INLINE static Float sqrt(Float a) { return _mm256_sqrt_ps(a); }
  OPSMITH_INLINE static Float fma(Float a, Float b, Float c) { return _mm256_fmadd_ps(a, b, c); }
  OPSMITH_INLINE static Float clamp(Float a, Float low, Float high) {
    // On a NaN these instructions return their second operand.
    return _mm256_min_ps(high, _mm256_max_ps(low, a));
  }
  OPSMITH_INLINE static Float if_less(Float a, Float b, Float then, Float otherwise) {
    return _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
  }
  template <Toward direction>
  OPSMITH_INLINE static Float whole(Float a) {
    return _mm256_round_ps(a, static_cast<int>(direction) | _MM_FROUND_NO_EXC);
  }
  OPSMITH_INLINE static void store_sums(float* to, int64_t count, Float a, Float b, Float c,
                                        Float d) {
    const Float ab = add(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
    const Float cd = add(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
    const Float all = add(_mm256_shuffle_ps(ab, cd, 0x44), _mm256_shuffle_ps(ab, cd, 0xee));
    const __m128 four = _mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps(all, 1));
    x86::store_bytes(to, _mm_castps_si128(four), 4 * count);
  }
  OPSMITH_INLINE static float sum(Float a) {
    const __m128 four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
    const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
  }
  OPSMITH_INLINE static float least(Float a) {
    return fold(a, [](Float x, Float y) OPSMITH_INLINE_LAMBDA { return min(x, y); });
  }
  OPSMITH_INLINE static float greatest(Float a) {
    return fold(a, [](Float x, Float y) OPSMITH_INLINE_LAMBDA { return max(x, y); });
  }

  OPSMITH_INLINE static Bits splat_bits(uint32_t value) {
    return _mm256_set1_epi32(static_cast<int>(value));
  }
  OPSMITH_INLINE static Bits as_bits(Float a) { return _mm256_castps_si256(a); }
  OPSMITH_INLINE static Float as_float(Bits a) { return _mm256_castsi256_ps(a); }
  OPSMITH_INLINE static Float convert(Bits a) { return _mm256_cvtepi32_ps(a); }
  OPSMITH_INLINE static Bits round(Float a) { return _mm256_cvtps_epi32(a); }
  OPSMITH_INLINE static Bits truncate(Float a) { return _mm256_cvttps_epi32(a); }
  OPSMITH_INLINE static Bits shift_left(Bits a, int count) { return _mm256_slli_epi32(a, count); }
  OPSMITH_INLINE static Bits bit_and(Bits a, Bits b) { return _mm256_and_si256(a, b); }
  OPSMITH_INLINE static Bits bit_xor(Bits a, Bits b) { return _mm256_xor_si256(a, b); }
  OPSMITH_INLINE static Bits bit_or(Bits a, Bits b) { return _mm256_or_si256(a, b); }
  OPSMITH_INLINE static Bits add_bits(Bits a, Bits b) { return _mm256_add_epi32(a, b); }
  OPSMITH_INLINE static Bits mul_bits(Bits a, Bits b) { return _mm256_mullo_epi32(a, b); }
  OPSMITH_INLINE static Bits running_sum(Bits a) {
    a = add_bits(a, _mm256_slli_si256(a, 4));
    a = add_bits(a, _mm256_slli_si256(a, 8));
    const Bits half_totals = _mm256_shuffle_epi32(a, 0xff);
    return add_bits(a, _mm256_permute2x128_si256(half_totals, half_totals, 0x08));
  }
  OPSMITH_INLINE static Bits splat_last(Bits a) {
    return _mm256_permutevar8x32_epi32(a, splat_bits(7));
  }
  OPSMITH_INLINE static Bits sub_bits(Bits a, Bits b) { return _mm256_sub_epi32(a, b); }
  OPSMITH_INLINE static Bits max_bits(Bits a, Bits b) { return _mm256_max_epu32(a, b); }
  OPSMITH_INLINE static Bits shift_right(Bits a, int count) { return _mm256_srli_epi32(a, count); }
  OPSMITH_INLINE static void mul_wide(Bits a, uint32_t factor, Bits& high, Bits& low) {
    const Bits even = _mm256_mul_epu32(a, splat_bits(factor));
    const Bits odd = _mm256_mul_epu32(_mm256_srli_epi64(a, 32), splat_bits(factor));
    high = _mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xaa);
    low = _mm256_blend_epi32(even, _mm256_slli_epi64(odd, 32), 0xaa);
  }
  OPSMITH_INLINE static Bits shift_right_signed(Bits a, int count) {
    return _mm256_srai_epi32(a, count);
  }
  OPSMITH_INLINE static Float look_up(const float* table, Bits index) {
    return _mm256_i32gather_ps(table, index, 4);
  }

  OPSMITH_INLINE static Bits shift_halves_right_signed(Bits a, int count) {
    return _mm256_srai_epi16(a, count);
  }
  template <int which>
  OPSMITH_INLINE static Float widen_halves(Bits a) {
    return _mm256_cvtph_ps(which == 0 ? _mm256_castsi256_si128(a) : _mm256_extracti128_si256(a, 1));
  }
  OPSMITH_INLINE static Bits look_up_bytes(const uint8_t* table, Bits index) {
    return _mm256_shuffle_epi8(
        _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table))),
        index);
  }
  OPSMITH_INLINE static Bits add_byte_pairs(Bits sums, Bits u, Bits s) {
    return x86::add_byte_pairs(sums, u, s);
  }
  OPSMITH_INLINE static Bits half_pairs(Bits a, Bits b) { return _mm256_madd_epi16(a, b); }
  OPSMITH_INLINE static Bits byte_pairs(Bits u, Bits s) { return x86::byte_pairs(u, s); }
  OPSMITH_INLINE static Bits add_small_quads(Bits sums, Bits u, Bits s) {
    return x86::add_small_quads(sums, u, s, splat_bits(0x10001));
  }
  OPSMITH_INLINE static Bits add_nibble_pairs(Bits sums, Bits u, Bits s) {
    return add_byte_pairs(sums, u, s);
  }
  OPSMITH_INLINE static Bits add_half_pairs(Bits sums, Bits a, Bits b) {
    return x86::add_half_pairs(sums, a, b);
  }
  static constexpr Quads quads = Quads::none;

  OPSMITH_INLINE static Float add_products(Float sums, Float a, Float b) {
    return x86::add_float_products(sums, a, b);
  }
  static constexpr int registers = 16;
  static constexpr int64_t square_side = 8;
  template <class T>
  OPSMITH_INLINE static void transpose_square(const T* from, int64_t from_stride, float* to,
                                              int64_t to_stride) {
    // Rows i and i + 4 load into one vector, which leaves two 4 x 4 transposes side by side.
    for (int64_t first = 0; first < 8; first += 4) {
      Float rows[4];
      for (int64_t i = 0; i < 4; ++i) {
        rows[i] = _mm256_set_m128(load_four(from + (i + 4) * from_stride + first),
                                  load_four(from + i * from_stride + first));
      }
      const Float low01 = _mm256_unpacklo_ps(rows[0], rows[1]);
      const Float low23 = _mm256_unpacklo_ps(rows[2], rows[3]);
      const Float high01 = _mm256_unpackhi_ps(rows[0], rows[1]);
      const Float high23 = _mm256_unpackhi_ps(rows[2], rows[3]);
      store(to + first * to_stride, _mm256_shuffle_ps(low01, low23, 0x44));
      store(to + (first + 1) * to_stride, _mm256_shuffle_ps(low01, low23, 0xee));
      store(to + (first + 2) * to_stride, _mm256_shuffle_ps(high01, high23, 0x44));
      store(to + (first + 3) * to_stride, _mm256_shuffle_ps(high01, high23, 0xee));
    }
  }

  struct Doubles {
    using Float = __m256d;
    OPSMITH_INLINE static constexpr int64_t lanes() { return 4; }
    OPSMITH_INLINE static Float load(const double* from) { return _mm256_loadu_pd(from); }
    OPSMITH_INLINE static void store(double* to, Float a) { _mm256_storeu_pd(to, a); }
    OPSMITH_INLINE static Float splat(double value) { return _mm256_set1_pd(value); }
    OPSMITH_INLINE static Float add(Float a, Float b) { return _mm256_add_pd(a, b); }
    OPSMITH_INLINE static Float add_products(Float sums, Float a, Float b) {
      return x86::add_double_products(sums, a, b);
    }
    static constexpr int64_t square_side = 4;
    OPSMITH_INLINE static void transpose_square(const double* from, int64_t from_stride, double* to,
                                                int64_t to_stride) {
      for (int64_t first = 0; first < 4; first += 2) {
        const Float even = _mm256_loadu2_m128d(from + 2 * from_stride + first, from + first);
        const Float odd =
            _mm256_loadu2_m128d(from + 3 * from_stride + first, from + from_stride + first);
        store(to + first * to_stride, _mm256_unpacklo_pd(even, odd));
        store(to + (first + 1) * to_stride, _mm256_unpackhi_pd(even, odd));
      }
    }
  };

 private:
  OPSMITH_INLINE static __m128 load_four(const float* from) { return _mm_loadu_ps(from); }
  OPSMITH_INLINE static __m128 load_four(const Float16* from) {
    return _mm_cvtph_ps(_mm_loadu_si64(from));
  }
  OPSMITH_INLINE static __m128 load_four(const BFloat16* from) {
    return _mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadu_si64(from)));
  }

  OPSMITH_INLINE static Bits first_lanes(int64_t count) {
    return _mm256_cmpgt_epi32(splat_bits(static_cast<uint32_t>(count)),
                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  }

  OPSMITH_INLINE static __m128i load_halves(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
  }
  // There is no 16-bit masked load: take whole pairs, then blend in the last element.
  template <class Half>
  OPSMITH_INLINE static __m128i load_halves(const Half* from, int64_t count) {
    const __m128i pairs = _mm_maskload_epi32(reinterpret_cast<const int*>(from),
                                             _mm256_castsi256_si128(first_lanes(count / 2)));
    const __m128i is_last = _mm_cmpeq_epi16(_mm_set1_epi16(static_cast<int16_t>(count - 1)),
                                            _mm_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7));
    return _mm_blendv_epi8(pairs, _mm_set1_epi16(read_unaligned<int16_t>(from + count - 1)),
                           is_last);
  }

  OPSMITH_INLINE static void store_halves(void* to, __m128i a, int64_t count = 8) {
    x86::store_bytes(to, a, 2 * count);
  }

  // `count` is from 1 to 8.
  OPSMITH_INLINE static __m128i load_bytes(const uint8_t* from, int64_t count) {
    uint64_t bytes = 0;
    while (count-- > 0) bytes = bytes << 8 | from[count];
    return _mm_cvtsi64_si128(static_cast<int64_t>(bytes));
  }
  template <int bits>
  OPSMITH_INLINE static Bits spread_codes(__m128i bytes) {
    if constexpr (bits == 8) return _mm256_cvtepu8_epi32(bytes);
    const Bits all = bits == 4 ? _mm256_broadcastd_epi32(bytes) : _mm256_broadcastw_epi16(bytes);
    const Bits shifts =
        _mm256_setr_epi32(0, bits, 2 * bits, 3 * bits, 4 * bits, 5 * bits, 6 * bits, 7 * bits);
    return bit_and(_mm256_srlv_epi32(all, shifts), splat_bits((1 << bits) - 1));
  }

  OPSMITH_INLINE static float fold(Float a, const auto& combine) {
    a = combine(a, _mm256_permute2f128_ps(a, a, 1));
    a = combine(a, _mm256_shuffle_ps(a, a, 0x4e));
    return _mm256_cvtss_f32(combine(a, _mm256_movehdup_ps(a)));
  }
};

}  // namespace opsmith::simd
