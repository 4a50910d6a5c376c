#pragma once

// Random integer weights of every kind that can be stored, and their values in float64.

#include <vector>

#include "base/arithmetic.h"
#include "opsmith/number_formats.h"
#include "support/testing.h"

namespace opsmith::test {

struct CodedWeights {
  CodedWeights(Random& random, int64_t rows, int64_t columns) {
    using enum NumberFormat;
    const NumberFormat format = random.pick({int4, uint4, int5, int6, int8, uint8});
    const int64_t bits = code_bits(format), half = 1 << (bits - 1);
    const bool is_signed = format != uint4 && format != uint8;
    const bool has_factors = random.one_in(3), has_offsets = random.one_in(2);
    const int64_t group = random.pick<int64_t>({16, 32, 32, 48, 128, has_factors ? 32 : 0});
    const int64_t groups = group == 0 ? 1 : divide_up(columns, group),
                  covered = 1 << random.integer(0, 3);
    const int64_t each = has_offsets ? 2 : 1, stretches = divide_up(groups, covered);
    const auto new_scales = [&, dtype = has_factors ? DType::int8 : random.float_dtype()] {
      return random.uniform(dtype, {rows, groups}, has_factors ? -128 : -1, has_factors ? 127 : 1);
    };
    codes = random.uniform(DType::uint8, {rows, divide_up(columns * bits, 8)}, 0, 255.9);
    scales = new_scales();
    if (has_offsets) offsets = new_scales();
    if (has_factors)
      factors = random.uniform(DType::float16, {rows, stretches * each}, -0.01, 0.01);
    matrix = {.codes = codes,
              .format = format,
              .columns = columns,
              .scales = scales,
              .offsets = offsets,
              .block_columns = group,
              .zero_point = random.integer(0, 2 * half - 1) - (is_signed ? half : 0),
              .adds_offsets = has_offsets && random.one_in(2),
              .factors = factors,
              .factor_columns = has_factors ? covered * group : 0};
    for (int64_t i = 0; i < rows * columns; ++i) {
      const int64_t row = i / columns, column = i % columns, own = group == 0 ? 0 : column / group;
      int64_t code = 0;
      for (int64_t bit = 0, at = column * bits; bit < bits; ++bit, ++at)
        code |= int64_t{codes.as<uint8_t>()[row * codes.size(1) + at / 8] >> at % 8 & 1} << bit;
      if (is_signed && code >= half) code -= 2 * half;
      double scale = scales.get(row * groups + own),
             offset = has_offsets ? offsets.get(row * groups + own) : 0;
      if (has_factors) {
        scale *= factors.get((row * stretches + own / covered) * each);
        offset *= factors.get((row * stretches + own / covered) * each + each - 1);
      }
      values.push_back(static_cast<double>(code - matrix.zero_point) * scale +
                       offset * (matrix.adds_offsets ? 1 : scale));
    }
  }

  Array codes, scales, offsets, factors;
  ScaledMatrix matrix;
  std::vector<double> values;
};

}  // namespace opsmith::test
