#pragma once

// Choosing the scale and the offset of one block of a matrix.

#include <algorithm>
#include <cmath>
#include <span>

#include "base/half.h"
#include "base/overlap.h"
#include "ops/formats/grid_search.h"
#include "ops/formats/scaled_matrix.h"

namespace opsmith {

struct ValueRange {
  float low = 0;
  float high = 0;
};

/// The values, less the zero point, that a block's range is mapped to.
inline ValueRange code_range(const ScaledMatrix& matrix) {
  const auto zero = static_cast<float>(matrix.zero_point);
  return {traits_of(matrix.format).lowest - zero, traits_of(matrix.format).highest - zero};
}

/// Stores `value`, and returns what was stored.
inline float store_scale(const View& array, int64_t i, float value) {
  return with_float_type(
      array.dtype(), [&]<class T>(T) { return to_float(array.as<T>()[i] = from_float<T>(value)); });
}

/// code = value / scale + zero.
struct CodeMapping {
  float scale;
  float zero;
};

class BlockScaler {
 public:
  BlockScaler(const Check& check, const ScaledMatrix& out)
      : check_(check), out_(out), codes_(code_range(out)) {
    check.that(
        out.offsets.present() || (codes_.low < 0 && codes_.high > 0) || !out.scales.present(),
        "{} codes with a zero point of {} have only one sign, so they need offsets",
        name_of(out.format), out.zero_point);
  }

  /// Chooses and stores the block's scale and offset.
  CodeMapping operator()(int64_t block, const ValueRange& values) const {
    const auto zero = static_cast<float>(out_.zero_point);
    const float largest = std::max(-values.low, values.high);
    if (out_.scales.dtype() == DType::uint8) {
      const int exponent =
          largest == 0 ? -127
                       : std::clamp(std::ilogb(largest) - std::ilogb(codes_.high), -127, 127);
      out_.scales.as<uint8_t>()[block] = exponent + 127;
      return {std::ldexp(1.0F, exponent), zero};
    }
    float ideal = largest / std::min(-codes_.low, codes_.high);
    if (out_.offsets.present()) {
      ideal = (values.high / 2 - values.low / 2) / ((codes_.high - codes_.low) / 2);
    } else if (traits_of(out_.format).scale_may_be_negative && out_.zero_point == 0) {
      ideal = (values.high > -values.low ? values.high : values.low) / codes_.low;
    }
    float scale = store_scale(out_.scales, block, ideal);
    check_.that(std::isfinite(scale), "a block needs a scale of {}, which {} cannot hold", ideal,
                out_.scales.dtype());
    if (scale == 0) scale = store_scale(out_.scales, block, 1);
    if (!out_.offsets.present()) return {scale, zero};
    // A whole number, so that zero stays exact.
    return {scale,
            zero - store_scale(out_.offsets, block, std::rint(values.low / scale) - codes_.low)};
  }

  /// Replaces a block's `plain` mapping with the best that a search finds.
  CodeMapping improved(const FormatKernels& kernels, int64_t block, const CodeMapping& plain,
                       std::span<const float> values, const float* importance) const {
    const auto zero = static_cast<float>(out_.zero_point);
    const Grid grid =
        best_grid(kernels, {values.data(), importance, std::ssize(values), codes_.low, codes_.high},
                  {plain.scale, zero - plain.zero}, out_.offsets.present(), out_.scales.dtype());
    store_scale(out_.scales, block, grid.scale);
    if (out_.offsets.present()) store_scale(out_.offsets, block, grid.offset);
    return {grid.scale, zero - grid.offset};
  }

 private:
  Check check_;
  ScaledMatrix out_;
  ValueRange codes_;
};

/// Checks the arguments that every way of quantizing has, and returns the shape.
inline MatrixShape check_quantizing(const Check& check, const ConstView& values,
                                    const ScaledMatrix& out) {
  const MatrixShape shape(check, "out", out);
  check.shape("values", values, {shape.rows, shape.columns});
  check.kernel_float("values", values);
  check.that(!has_foreign_scales(out), "out can neither add its offsets nor have factors");
  check.that(out.codes.contiguous() && out.scales.contiguous() && out.offsets.contiguous(),
             "the arrays of out must be contiguous");
  check_apart(check, {{"codes", out.codes}, {"scales", out.scales}, {"offsets", out.offsets}},
              {{"values", values}});
  return shape;
}

}  // namespace opsmith
