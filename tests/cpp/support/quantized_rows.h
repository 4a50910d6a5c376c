#pragma once

// Quantized rows, read one value at a time from the format's description.

#include <cmath>

#include "base/half.h"
#include "base/unaligned.h"
#include "opsmith/quantize.h"
#include "support/testing.h"

namespace opsmith::test {

inline RowType random_row_type(Random& random) {
  return {static_cast<RowFormat>(random.integer(0, 5)), random.integer(3, 5), random.integer(5, 9)};
}

inline int code_bits(RowFormat format) {
  return format == RowFormat::int8   ? 8
         : format == RowFormat::int4 ? 4
         : format == RowFormat::int2 ? 2
                                     : 0;
}

inline double decoded(const uint8_t* row, const RowType& type, int64_t column) {
  if (type.format == RowFormat::float32) return read_unaligned<float>(row + 4 * column);
  if (type.format == RowFormat::float16) return to_float(read_unaligned<Float16>(row + 2 * column));
  if (type.format == RowFormat::fp8) {
    const int steps = 128 >> type.fp8_exponent_bits;
    const int exponent = row[column] % 128 / steps;
    const double significand = (exponent > 0) + static_cast<double>(row[column] % steps) / steps;
    return std::ldexp(row[column] < 128 ? significand : -significand,
                      std::max(exponent, 1) - static_cast<int>(type.fp8_exponent_bias));
  }
  const int bits = code_bits(type.format);
  const int code = (row[4 + column * bits / 8] >> (column * bits % 8)) % (1 << bits);
  return static_cast<double>(to_float(read_unaligned<Float16>(row))) * code +
         to_float(read_unaligned<Float16>(row + 2));
}

}  // namespace opsmith::test
