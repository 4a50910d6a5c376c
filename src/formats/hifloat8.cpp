#include "formats/hifloat8.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

namespace opsmith::formats::hifloat8 {

float value(int code) {
  if (code >= 128)
    return code == 128 ? std::numeric_limits<float>::quiet_NaN() : -value(code - 128);
  if (code == 0x6f) return std::numeric_limits<float>::infinity();
  if (code < 8) return code == 0 ? 0 : std::ldexp(1.0F, code - 23);
  // A prefix says how many bits the exponent has. They are its sign, then those below a leading 1.
  const int exponent_bits = code >= 0x60   ? 4
                            : code >= 0x40 ? 3
                            : code >= 0x20 ? 2
                            : code >= 0x10 ? 1
                                           : 0;
  const int steps = 8 >> std::max(exponent_bits - 2, 0);
  const int leading = (1 << exponent_bits) / 2;
  const int field = code / steps % (1 << exponent_bits);
  const int exponent = exponent_bits == 0 ? 0 : field < leading ? leading + field : -field;
  return std::ldexp(1 + static_cast<float>(code % steps) / static_cast<float>(steps), exponent);
}

uint8_t encode(float number, bool saturate) {
  const uint32_t sign = bits_of(number) >> 31 << 7;
  uint32_t bits = bits_of(number) & 0x7fffffff;
  if (bits > 0x7f800000) return 0x80;
  if (bits >= bits_of(40960)) return sign | (saturate ? 0x6e : 0x6f);
  if (bits < bits_of(0x1p-23F)) return 0;
  const auto mantissa_bits = [](int exponent) {
    const int size = exponent < 0 ? -exponent : exponent;
    return size > 15 ? 0 : size > 7 ? 1 : size > 3 ? 2 : 3;
  };
  // Half a step, then truncation: ties go away from zero.
  const int dropped = 23 - mantissa_bits(static_cast<int>(bits >> 23) - 127);
  bits = (bits + (1U << (dropped - 1))) >> dropped << dropped;
  const int exponent = static_cast<int>(bits >> 23) - 127;
  if (exponent < -15) return sign | (exponent < -22 ? 1 : exponent + 23);
  const int width = mantissa_bits(exponent);
  const uint32_t mantissa = (bits & 0x7fffff) >> (23 - width);
  if (exponent == 0) return sign | 8 | mantissa;
  const int size = exponent < 0 ? -exponent : exponent;
  const int leading = size > 7 ? 8 : size > 3 ? 4 : size > 1 ? 2 : 1;
  const int prefix = size > 7 ? 0x60 : size > 3 ? 0x40 : size > 1 ? 0x20 : 0x10;
  return sign | prefix | (exponent < 0 ? size : size - leading) << width | mantissa;
}

uint8_t packed_byte(uint8_t code) {
  static const auto packed_magnitudes = [] {
    std::array<uint8_t, 128> by_value, packed;
    std::iota(by_value.begin(), by_value.end(), 0);
    std::ranges::sort(by_value, {}, value);
    for (int rank = 0; rank < 128; ++rank)
      packed[by_value[rank]] = (rank % 8 * 16 + rank / 8 + 127) % 128;
    return packed;
  }();
  return packed_magnitudes[code % 128] | (code & 128);
}

}  // namespace opsmith::formats::hifloat8
