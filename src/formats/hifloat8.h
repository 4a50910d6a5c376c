#pragma once

// HiFloat8's own codes are not in order of value, and a 256-entry lookup would be a gather. But in
// order of value, its magnitudes fall into 16 classes of 8, within each of which the bits of the
// bfloat16 rise by a fixed step. So packing recodes a magnitude by class and place, and decoding
// is three 16-entry lookups, which are single shuffles:
//
//   bfloat16 = 256 * upper[class] + (first_place[class] + place) * step[class]
//
// A packed byte is the sign, above 16 * place + class - 1. That leaves 127 for zero, which
// adding the 1 back turns into 128, for which a shuffle gives zero.

#include <cstdint>

#include "formats/traits.h"
#include "formats/words.h"

namespace opsmith::formats {
namespace hifloat8 {

struct Classes {
  uint8_t upper[16];
  uint8_t first_place[16];
  uint8_t step[16];
};

/// The power of two at which each class starts, and the last ends. Place 0 of class 0 is unused.
inline constexpr int class_exponents[17] = {-23, -15, -11, -7, -5, -3, -2, -1, 0,
                                            1,   2,   3,   4,  6,  8,  12, 16};

inline constexpr Classes classes = [] {
  Classes made{};
  for (int i = 0; i < 16; ++i) {
    const int first = (127 + class_exponents[i]) << 7;
    const int step = (class_exponents[i + 1] - class_exponents[i]) << 4;
    made.upper[i] = first >> 8;
    made.first_place[i] = (first & 255) / step;
    made.step[i] = step;
  }
  return made;
}();

float value(int code);
uint8_t encode(float number, bool saturate);
uint8_t packed_byte(uint8_t code);

}  // namespace hifloat8

struct HiFloat8Format {
  // Above 15 the format loses precision, so quantization stops there.
  static constexpr FormatTraits traits{.name = "hifloat8",
                                       .kind = FormatKind::minifloat,
                                       .bits = 8,
                                       .lowest = -15,
                                       .highest = 15,
                                       .value = hifloat8::value,
                                       .encode = hifloat8::encode,
                                       .packed_as = NumberFormat::hifloat8,
                                       .packed_byte = hifloat8::packed_byte,
                                       .misread_codes = {0x6f, 0xef, 0x80}};

  template <class V>
  OPSMITH_INLINE static void decode(const uint32_t* words, const auto& emit) {
    const auto word = V::load_bits(words);
    const auto number = V::add_bits(V::bit_and(word, every_byte<V>(0x7f)), every_byte<V>(1));
    const auto place = V::add_bits(V::bit_and(V::shift_right(number, 4), every_byte<V>(7)),
                                   V::look_up_bytes(hifloat8::classes.first_place, number));
    const auto step = V::look_up_bytes(hifloat8::classes.step, number);
    const auto upper = V::bit_or(V::look_up_bytes(hifloat8::classes.upper, number),
                                 V::bit_and(word, every_byte<V>(0x80)));
    const auto high_bytes = V::splat_bits(0xff00ff00);
    const auto even = V::bit_and(V::shift_left(upper, 8), high_bytes);
    emit_bfloat16<V>(V::add_byte_pairs(even, V::bit_and(step, V::splat_bits(0x00ff00ff)), place), 0,
                     2, emit);
    emit_bfloat16<V>(
        V::add_byte_pairs(V::bit_and(upper, high_bytes), V::bit_and(step, high_bytes), place), 1, 2,
        emit);
  }
};

}  // namespace opsmith::formats
