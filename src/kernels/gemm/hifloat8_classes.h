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

namespace opsmith::hifloat8 {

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

/// For the magnitude that has `rank` smaller ones.
constexpr uint8_t packed_magnitude(int rank) { return (rank % 8 * 16 + rank / 8 + 127) % 128; }

}  // namespace opsmith::hifloat8
