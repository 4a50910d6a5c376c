#pragma once

// The interface of portable.h for AVX-512 F, CD, BW, DQ and VL.

#include <cstdint>

#include "base/arithmetic.h"
#include "base/inline.h"
#include "base/unaligned.h"
#include "opsmith/dtype.h"
#include "simd/avx2.h"
#include "simd/quads.h"
#include "simd/x86.h"

namespace opsmith::simd {

struct Avx512 {
  using Float = __m512;
  using Bits = __m512i;

  OPSMITH_INLINE static constexpr int64_t lanes() { return 16; }

  OPSMITH_INLINE static Float load(const float* from) { return _mm512_loadu_ps(from); }
  OPSMITH_INLINE static Float load(const float* from, int64_t count) {
    return _mm512_maskz_loadu_ps(first_lanes(count), from);
  }
  OPSMITH_INLINE static Float load(const Float16* from, auto... count) {
    return _mm512_cvtph_ps(load_halves(from, count...));
  }
  OPSMITH_INLINE static Float load(const BFloat16* from, auto... count) {
    return as_float(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_halves(from, count...)), 16));
  }

  OPSMITH_INLINE static void store(float* to, Float a) { _mm512_storeu_ps(to, a); }
  OPSMITH_INLINE static void store(float* to, Float a, int64_t count) {
    _mm512_mask_storeu_ps(to, first_lanes(count), a);
  }
  OPSMITH_INLINE static void store(Float16* to, Float a, auto... count) {
    store_halves(to, to_float16<_MM_FROUND_TO_NEAREST_INT>(a), count...);
  }
  OPSMITH_INLINE static void store(BFloat16* to, Float a, auto... count) {
    const Bits odd = bit_and(shift_right(as_bits(a), 16), splat_bits(1));
    const Bits rounded = _mm512_add_epi32(as_bits(a), _mm512_add_epi32(odd, splat_bits(0x7fff)));
    const __mmask16 is_nan = _mm512_cmp_ps_mask(a, a, _CMP_UNORD_Q);
    const Bits result = _mm512_mask_or_epi32(rounded, is_nan, as_bits(a), splat_bits(0x400000));
    store_toward_zero(to, as_float(result), count...);
  }
  OPSMITH_INLINE static void stream(float* to, Float a) { _mm512_stream_ps(to, a); }
  OPSMITH_INLINE static void finish_streams() { _mm_sfence(); }
  OPSMITH_INLINE static void store_toward_zero(Float16* to, Float a, auto... count) {
    store_halves(to, to_float16<_MM_FROUND_TO_ZERO>(a), count...);
  }
  OPSMITH_INLINE static void store_toward_zero(BFloat16* to, Float a, auto... count) {
    store_halves(to, _mm512_cvtepi32_epi16(shift_right(as_bits(a), 16)), count...);
  }

  OPSMITH_INLINE static Bits load_bits(const uint32_t* from) { return _mm512_loadu_si512(from); }
  OPSMITH_INLINE static void store_bits(uint32_t* to, Bits a) { _mm512_storeu_si512(to, a); }
  template <int bits>
  OPSMITH_INLINE static Bits load_codes(const uint8_t* bytes, int64_t first) {
    bytes += (first * bits) >> 3;
    if constexpr (bits == 4) return spread_codes<4>(_mm_loadu_si64(bytes));
    if constexpr (bits == 2) return spread_codes<2>(_mm_set1_epi32(read_unaligned<int32_t>(bytes)));
    return spread_codes<8>(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes)));
  }
  template <int bits>
  OPSMITH_INLINE static Bits load_codes(const uint8_t* bytes, int64_t first, int64_t count) {
    return spread_codes<bits>(_mm_maskz_loadu_epi8(first_lanes(divide_up(count * bits, 8)),
                                                   bytes + ((first * bits) >> 3)));
  }
  template <int bits>
  OPSMITH_INLINE static void store_codes(uint8_t* bytes, int64_t first, Bits a,
                                         int64_t count = 16) {
    if (bits == 8 && count < 16)
      return _mm_mask_storeu_epi8(bytes + first, first_lanes(count), _mm512_cvtepi32_epi8(a));
    x86::store_bytes(bytes + ((first * bits) >> 3), x86::pack_codes<bits>(_mm512_cvtepi32_epi8(a)),
                     divide_up(count * bits, 8));
  }
  OPSMITH_INLINE static void store_low_bytes(std::byte* to, Bits a) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(a));
  }
  OPSMITH_INLINE static void store_low_bytes(std::byte* to, Bits a, Bits b) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm512_castsi512_si256(join_quarters(pick_low_bytes(a, b))));
  }
  OPSMITH_INLINE static void store_low_bytes(std::byte* to, Bits a, Bits b, Bits c, Bits d) {
    const Bits abc =
        _mm512_mask_shuffle_epi8(pick_low_bytes(a, b), 0x0f000f000f000f00, c, low_bytes());
    _mm512_storeu_si512(
        to, join_quarters(_mm512_mask_shuffle_epi8(abc, 0xf000f000f000f000, d, low_bytes())));
  }
  OPSMITH_INLINE static Bits load_byte_pairs(const uint8_t* bytes, int64_t first) {
    // In each lane, the two low bytes pick from the 16 loaded and 0xff gives zero.
    const Bits picks =
        _mm512_setr_epi32(0x0001, 0x0100, 0x0203, 0x0302, 0x0405, 0x0504, 0x0607, 0x0706, 0x0809,
                          0x0908, 0x0a0b, 0x0b0a, 0x0c0d, 0x0d0c, 0x0e0f, 0x0f0e);
    const __m128i loaded = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes + first));
    return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(loaded),
                               _mm512_or_si512(picks, splat_bits(0xffff0000)));
  }
  OPSMITH_INLINE static void store_interleaved(uint32_t* to, Bits a, Bits b, Bits c, Bits d) {
    const Bits ac_low = zip_low(a, c);
    const Bits ac_high = zip_high(a, c);
    const Bits bd_low = zip_low(b, d);
    const Bits bd_high = zip_high(b, d);
    _mm512_storeu_si512(to, zip_low(ac_low, bd_low));
    _mm512_storeu_si512(to + 16, zip_high(ac_low, bd_low));
    _mm512_storeu_si512(to + 32, zip_low(ac_high, bd_high));
    _mm512_storeu_si512(to + 48, zip_high(ac_high, bd_high));
  }

  OPSMITH_INLINE static Float splat(float value) { return _mm512_set1_ps(value); }
  OPSMITH_INLINE static Float splat(Float16 value) {
    return _mm512_cvtph_ps(_mm256_set1_epi16(static_cast<int16_t>(value.bits)));
  }
  OPSMITH_INLINE static Float sub(Float a, Float b) { return _mm512_sub_ps(a, b); }
  OPSMITH_INLINE static Float min(Float a, Float b) { return _mm512_min_ps(a, b); }
  OPSMITH_INLINE static Float max(Float a, Float b) { return _mm512_max_ps(a, b); }
  OPSMITH_INLINE static Float first_from(Float a, int64_t count, Float b) {
    return _mm512_mask_mov_ps(b, first_lanes(count), a);
  }
  OPSMITH_INLINE static Float add(Float a, Float b) { return _mm512_add_ps(a, b); }
  OPSMITH_INLINE static Float mul(Float a, Float b) { return _mm512_mul_ps(a, b); }
  OPSMITH_INLINE static Float div(Float a, Float b) { return _mm512_div_ps(a, b); }
  OPSMITH_INLINE static Float sqrt(Float a) { return _mm512_sqrt_ps(a); }
  OPSMITH_INLINE static Float fma(Float a, Float b, Float c) { return _mm512_fmadd_ps(a, b, c); }
  OPSMITH_INLINE static Float clamp(Float a, Float low, Float high) {
    // On a NaN these instructions return their second operand.
    return _mm512_min_ps(high, _mm512_max_ps(low, a));
  }
  OPSMITH_INLINE static Float if_less(Float a, Float b, Float then, Float otherwise) {
    return _mm512_mask_mov_ps(otherwise, _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), then);
  }
  template <Toward direction>
  OPSMITH_INLINE static Float whole(Float a) {
    return _mm512_roundscale_ps(a, static_cast<int>(direction) | _MM_FROUND_NO_EXC);
  }
  OPSMITH_INLINE static void store_sums(float* to, int64_t count, Float a, Float b, Float c,
                                        Float d) {
    const Float ab = add(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
    const Float cd = add(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
    Float all = add(_mm512_shuffle_ps(ab, cd, 0x44), _mm512_shuffle_ps(ab, cd, 0xee));
    all = add(all, _mm512_shuffle_f32x4(all, all, 0x4e));
    all = add(all, _mm512_shuffle_f32x4(all, all, 0xb1));
    _mm_mask_storeu_ps(to, static_cast<__mmask8>(first_lanes(count)), _mm512_castps512_ps128(all));
  }
  OPSMITH_INLINE static float sum(Float a) { return _mm512_reduce_add_ps(a); }
  OPSMITH_INLINE static float least(Float a) { return _mm512_reduce_min_ps(a); }
  OPSMITH_INLINE static float greatest(Float a) { return _mm512_reduce_max_ps(a); }

  OPSMITH_INLINE static Bits splat_bits(uint32_t value) {
    return _mm512_set1_epi32(static_cast<int>(value));
  }
  OPSMITH_INLINE static Bits as_bits(Float a) { return _mm512_castps_si512(a); }
  OPSMITH_INLINE static Float as_float(Bits a) { return _mm512_castsi512_ps(a); }
  OPSMITH_INLINE static Float convert(Bits a) { return _mm512_cvtepi32_ps(a); }
  OPSMITH_INLINE static Bits round(Float a) { return _mm512_cvtps_epi32(a); }
  OPSMITH_INLINE static Bits truncate(Float a) { return _mm512_cvttps_epi32(a); }
  OPSMITH_INLINE static Bits shift_left(Bits a, int count) { return _mm512_slli_epi32(a, count); }
  OPSMITH_INLINE static Bits bit_and(Bits a, Bits b) { return _mm512_and_si512(a, b); }
  OPSMITH_INLINE static Bits bit_xor(Bits a, Bits b) { return _mm512_xor_si512(a, b); }
  OPSMITH_INLINE static Bits bit_or(Bits a, Bits b) { return _mm512_or_si512(a, b); }
  OPSMITH_INLINE static Bits add_bits(Bits a, Bits b) { return _mm512_add_epi32(a, b); }
  OPSMITH_INLINE static Bits mul_bits(Bits a, Bits b) { return _mm512_mullo_epi32(a, b); }
  OPSMITH_INLINE static Bits running_sum(Bits a) {
    // Aligning at 16 - n over zeros moves the lanes up by n.
    a = add_bits(a, _mm512_alignr_epi32(a, splat_bits(0), 15));
    a = add_bits(a, _mm512_alignr_epi32(a, splat_bits(0), 14));
    a = add_bits(a, _mm512_alignr_epi32(a, splat_bits(0), 12));
    return add_bits(a, _mm512_alignr_epi32(a, splat_bits(0), 8));
  }
  OPSMITH_INLINE static Bits splat_last(Bits a) {
    return _mm512_permutexvar_epi32(splat_bits(15), a);
  }
  OPSMITH_INLINE static Bits sub_bits(Bits a, Bits b) { return _mm512_sub_epi32(a, b); }
  OPSMITH_INLINE static Bits max_bits(Bits a, Bits b) { return _mm512_max_epu32(a, b); }
  OPSMITH_INLINE static Bits shift_right(Bits a, int count) { return _mm512_srli_epi32(a, count); }
  OPSMITH_INLINE static void mul_wide(Bits a, uint32_t factor, Bits& high, Bits& low) {
    const Bits even = _mm512_mul_epu32(a, splat_bits(factor));
    const Bits odd = _mm512_mul_epu32(_mm512_srli_epi64(a, 32), splat_bits(factor));
    high = _mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_CDAB);
    low = _mm512_mask_shuffle_epi32(even, 0xaaaa, odd, _MM_PERM_CDAB);
  }
  OPSMITH_INLINE static Bits shift_right_signed(Bits a, int count) {
    return _mm512_srai_epi32(a, count);
  }
  OPSMITH_INLINE static Float look_up(const float* table, Bits index) {
    return _mm512_i32gather_ps(index, table, 4);
  }

  OPSMITH_INLINE static Bits shift_halves_right_signed(Bits a, int count) {
    return _mm512_srai_epi16(a, count);
  }
  template <int which>
  OPSMITH_INLINE static Float widen_halves(Bits a) {
    return _mm512_cvtph_ps(which == 0 ? _mm512_castsi512_si256(a)
                                      : _mm512_extracti64x4_epi64(a, 1));
  }
  OPSMITH_INLINE static Bits look_up_bytes(const uint8_t* table, Bits index) {
    return _mm512_shuffle_epi8(
        _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table))), index);
  }
  OPSMITH_INLINE static Bits add_byte_pairs(Bits sums, Bits u, Bits s) {
    return x86::add_byte_pairs(sums, u, s);
  }
  OPSMITH_INLINE static Bits half_pairs(Bits a, Bits b) { return _mm512_madd_epi16(a, b); }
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
  static constexpr int registers = 32;
  static constexpr int64_t square_side = Avx2::square_side;
  OPSMITH_INLINE static void transpose_square(auto... arguments) {
    Avx2::transpose_square(arguments...);
  }

  struct Doubles {
    using Float = __m512d;
    OPSMITH_INLINE static constexpr int64_t lanes() { return 8; }
    OPSMITH_INLINE static Float load(const double* from) { return _mm512_loadu_pd(from); }
    OPSMITH_INLINE static void store(double* to, Float a) { _mm512_storeu_pd(to, a); }
    OPSMITH_INLINE static Float splat(double value) { return _mm512_set1_pd(value); }
    OPSMITH_INLINE static Float add(Float a, Float b) { return _mm512_add_pd(a, b); }
    OPSMITH_INLINE static Float add_products(Float sums, Float a, Float b) {
      return x86::add_double_products(sums, a, b);
    }
    static constexpr int64_t square_side = Avx2::Doubles::square_side;
    OPSMITH_INLINE static void transpose_square(auto... arguments) {
      Avx2::Doubles::transpose_square(arguments...);
    }
  };

 private:
  OPSMITH_INLINE static __mmask16 first_lanes(int64_t count) {
    return static_cast<__mmask16>((1U << count) - 1);
  }
  // Bytes are shuffled only within each quarter of a vector. So word i of a quarter gets the low
  // bytes of vector i's quarter, and the words are then transposed.
  OPSMITH_INLINE static Bits low_bytes() { return splat_bits(0x0c080400); }
  OPSMITH_INLINE static Bits pick_low_bytes(Bits a, Bits b) {
    return _mm512_mask_shuffle_epi8(_mm512_shuffle_epi8(a, low_bytes()), 0x00f000f000f000f0, b,
                                    low_bytes());
  }
  OPSMITH_INLINE static Bits join_quarters(Bits a) {
    return _mm512_permutexvar_epi32(
        _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), a);
  }
  template <int bits>
  OPSMITH_INLINE static Bits spread_codes(__m128i bytes) {
    if constexpr (bits == 8) return _mm512_cvtepu8_epi32(bytes);
    if constexpr (bits == 4) {
      // A byte to each pair of lanes; the shift moves its upper half into the second.
      const Bits pairs = _mm512_cvtepu8_epi64(bytes);
      return bit_and(bit_or(pairs, _mm512_slli_epi64(pairs, 28)), splat_bits(15));
    }
    const Bits shifts =
        _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    return bit_and(_mm512_srlv_epi32(_mm512_broadcastd_epi32(bytes), shifts), splat_bits(3));
  }
  template <int rounding>
  OPSMITH_INLINE static __m256i to_float16(Float a) {
    return _mm512_maskz_cvtps_ph(0xffff, a, rounding);
  }
  OPSMITH_INLINE static __m256i load_halves(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(from));
  }
  OPSMITH_INLINE static __m256i load_halves(const void* from, int64_t count) {
    return _mm256_maskz_loadu_epi16(first_lanes(count), from);
  }
  OPSMITH_INLINE static void store_halves(void* to, __m256i a) {
    _mm256_storeu_si256(static_cast<__m256i*>(to), a);
  }
  OPSMITH_INLINE static void store_halves(void* to, __m256i a, int64_t count) {
    _mm256_mask_storeu_epi16(to, first_lanes(count), a);
  }
  OPSMITH_INLINE static Bits zip_low(Bits a, Bits b) {
    return _mm512_permutex2var_epi32(
        a, _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23), b);
  }
  OPSMITH_INLINE static Bits zip_high(Bits a, Bits b) {
    return _mm512_permutex2var_epi32(
        a, _mm512_setr_epi32(8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31), b);
  }
};

}  // namespace opsmith::simd
