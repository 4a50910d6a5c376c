#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/traits.h"
#include "kernels/dispatch.h"

namespace opsmith {

/// Weights that share a scale, and the range of their integer codes, less the zero point.
struct WeightGroup {
  const float* values;
  const float* importance;  ///< How much each value's error counts.
  int64_t count;
  float lowest_code;
  float highest_code;
};

inline constexpr int grid_count = 16;

/// On grid g, a value's code is the one nearest to value * inverse_scale[g] - offset[g].
struct Grids {
  float inverse_scale[grid_count];
  float offset[grid_count];
};

/// Sums over a group, each term times its importance. A miss is what rounding to the code took off.
struct GridErrors {
  float code_sum[grid_count];
  float code_squares[grid_count];
  float miss_sum[grid_count];
  float miss_squares[grid_count];
  float products[grid_count];  ///< Of each code with its miss.
};

/// How floats become int8 codes: (code - zero_point) * scale is the value. A scale of NaN stands
/// for values that are not all finite.
struct DynamicQuantization {
  float scale;
  int32_t zero_point;
  float factor;  ///< What the values are multiplied by: the inverse of the scale, but for rounding.
};

struct FormatKernels {
  /// Between any two of float32, float16 and bfloat16.
  void (*convert)(const void* from, DType from_dtype, int64_t count, void* to, DType to_dtype);
  /// Widens [low, high], which holds zero, to hold the values. A NaN or an infinity makes both NaN.
  void (*widen_range)(const void* values, DType dtype, int64_t count, float& low, float& high);
  /// To a format of at most 8 bits.
  void (*encode_values)(const float* values, int64_t count, const FormatTraits& format,
                        bool saturate, std::byte* out);
  /// Writes int8 codes, each exclusive-ored with `flip`, which is 0 or 128.
  void (*encode_bytes)(const void* values, DType dtype, int64_t count,
                       const DynamicQuantization& quantization, uint8_t flip, std::byte* codes);
  void (*measure_grids)(const WeightGroup& group, const Grids& grids, GridErrors& errors);
  /// A hash of the bytes, which depends on the instruction set.
  uint64_t (*fingerprint)(const std::byte* data, int64_t bytes);
};

OPSMITH_DISPATCH(FormatKernels, format_kernels)

}  // namespace opsmith
