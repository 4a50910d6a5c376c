#pragma once

#include <cstdint>

#include "base/rows.h"
#include "kernels/dispatch.h"
#include "opsmith/number_formats.h"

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

struct FormatKernels {
  /// Between any two of float32, float16 and bfloat16.
  void (*convert)(const void* from, DType from_dtype, int64_t count, void* to, DType to_dtype);
  /// Widens [low, high], which holds zero, to hold the values. A NaN or an infinity makes both NaN.
  void (*widen_range)(const float* values, int64_t count, float& low, float& high);
  /// To a format of 8 or 4 bits.
  void (*encode_values)(const float* values, int64_t count, NumberFormat format, bool saturate,
                        std::byte* out);
  /// One row of `quantize_rows_dynamically`.
  void (*quantize_row)(const Rows& values, int64_t row, int8_t* codes, float* scale,
                       int32_t* zero_point);
  void (*measure_grids)(const WeightGroup& group, const Grids& grids, GridErrors& errors);
};

OPSMITH_DISPATCH(FormatKernels, format_kernels)

}  // namespace opsmith
