#pragma once

// From a vector of packed words to floats. A word holds `per_word` consecutive k of one column,
// except where packing.cpp moves them so that the conversion from float16 lands in place.
// `decode(words, table, emit)` calls `emit(k, values)`. The true values are those times `factor`.

#include <cstdint>

#include "kernels/gemm/hifloat8_classes.h"
#include "kernels/gemm/kernels.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

template <class V, Coding coding>
struct WeightDecoder {
  static constexpr int per_word = coding == Coding::float32                                 ? 1
                                  : coding == Coding::float16 || coding == Coding::bfloat16 ? 2
                                  : coding == Coding::int4 || coding == Coding::e2m1        ? 8
                                                                                            : 4;
  static constexpr bool scaled = per_word > 2;
  static constexpr float factor = coding == Coding::e4m3 ? 256 : coding == Coding::e2m1 ? 0.5F : 1;

  OPSMITH_INLINE static void decode(const uint32_t* words, const float* table, const auto& emit) {
    const auto word = V::load_bits(words);
    if constexpr (coding == Coding::float32) {
      emit(0, V::as_float(word));
    } else if constexpr (coding == Coding::float16) {
      emit(0, V::load(reinterpret_cast<const Float16*>(words)));
      emit(1, V::load(reinterpret_cast<const Float16*>(words) + V::lanes()));
    } else if constexpr (coding == Coding::bfloat16) {
      emit_bfloat16(word, 0, 1, emit);
    } else if constexpr (coding == Coding::int8) {
      emit_integers<8>(V::bit_xor(word, every_byte(0x80)), 0, 1, emit);
    } else if constexpr (coding == Coding::int4) {
      emit_integers<4>(V::bit_xor(word, every_byte(0x88)), 0, 1, emit);
    } else if constexpr (coding == Coding::e2m1) {
      static constexpr uint8_t doubled[16] = {0, 1,   2,   3,   4,   6,   8,   12,
                                              0, 255, 254, 253, 252, 250, 248, 244};
      emit_integers<8>(V::look_up_bytes(doubled, V::bit_and(word, every_byte(15))), 0, 2, emit);
      emit_integers<8>(
          V::look_up_bytes(doubled, V::bit_and(V::shift_right(word, 4), every_byte(15))), 1, 2,
          emit);
    } else if constexpr (coding == Coding::hifloat8) {
      emit_hifloat8(word, emit);
    } else if constexpr (coding == Coding::table) {
      simd::unrolled<4>([&](auto k) OPSMITH_INLINE_LAMBDA {
        emit(k, V::look_up(table, V::bit_and(V::shift_right(word, 8 * k), V::splat_bits(255))));
      });
    } else {
      emit_fp8(V::shift_left(word, 8), 0, emit);
      emit_fp8(word, 2, emit);
    }
  }

 private:
  OPSMITH_INLINE static auto every_byte(uint32_t value) {
    return V::splat_bits(value * 0x01010101);
  }

  OPSMITH_INLINE static void emit_bfloat16(typename V::Bits halves, int first, int step,
                                           const auto& emit) {
    emit(first, V::as_float(V::shift_left(halves, 16)));
    emit(first + step, V::as_float(V::bit_and(halves, V::splat_bits(0xffff0000))));
  }

  template <int bits>
  OPSMITH_INLINE static void emit_integers(typename V::Bits word, int first, int step,
                                           const auto& emit) {
    simd::unrolled<32 / bits>([&](auto i) OPSMITH_INLINE_LAMBDA {
      emit(first + i * step,
           V::convert(V::shift_right_signed(V::shift_left(word, 32 - bits * (i + 1)), 32 - bits)));
    });
  }

  // The upper byte of each half. e5m2 is that byte of a float16, and e4m3 is one place lower.
  OPSMITH_INLINE static void emit_fp8(typename V::Bits word, int first, const auto& emit) {
    const auto halves = coding == Coding::e5m2 ? V::bit_and(word, V::splat_bits(0xff00ff00))
                                               : V::bit_and(V::shift_halves_right_signed(word, 1),
                                                            V::splat_bits(0xbf80bf80));
    emit(first, V::template widen_halves<0>(halves));
    emit(first + 1, V::template widen_halves<1>(halves));
  }

  OPSMITH_INLINE static void emit_hifloat8(typename V::Bits word, const auto& emit) {
    const auto number = V::add_bits(V::bit_and(word, every_byte(0x7f)), every_byte(1));
    const auto place = V::add_bits(V::bit_and(V::shift_right(number, 4), every_byte(7)),
                                   V::look_up_bytes(hifloat8::classes.first_place, number));
    const auto step = V::look_up_bytes(hifloat8::classes.step, number);
    const auto upper = V::bit_or(V::look_up_bytes(hifloat8::classes.upper, number),
                                 V::bit_and(word, every_byte(0x80)));
    const auto high_bytes = V::splat_bits(0xff00ff00);
    const auto even = V::bit_and(V::shift_left(upper, 8), high_bytes);
    emit_bfloat16(V::add_byte_pairs(even, V::bit_and(step, V::splat_bits(0x00ff00ff)), place), 0, 2,
                  emit);
    emit_bfloat16(
        V::add_byte_pairs(V::bit_and(upper, high_bytes), V::bit_and(step, high_bytes), place), 1, 2,
        emit);
  }
};

template <class V, int number = 0>
OPSMITH_INLINE void with_weight_decoder(Coding coding, const auto& body) {
  if constexpr (number < static_cast<int>(Coding::table)) {
    if (static_cast<int>(coding) != number) return with_weight_decoder<V, number + 1>(coding, body);
  }
  body(WeightDecoder<V, static_cast<Coding>(number)>{});
}

}  // namespace opsmith::OPSMITH_TARGET
