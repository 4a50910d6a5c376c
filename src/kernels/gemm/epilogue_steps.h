#pragma once

// An epilogue as the kernels take it: bound to one block of sums, so that every pointer is to the
// block's first row and column. src/ops/gemm/epilogue.h has the form that a plan keeps.

#include <cstddef>
#include <cstdint>

#include "base/rows.h"
#include "opsmith/activation.h"

namespace opsmith {

/// What each step does to the sum s at row r and column c. `operand` is the step's own array.
enum class StepKind : uint8_t {
  add_left_totals,       ///< s += factor * (the sum of left row r), in int32.
  subtract_zero_points,  ///< s -= (the zero point of left row r) * (the sum of right column c).
  add_column_integers,   ///< s += operand[c], in int32.
  to_floats,             ///< From int32.
  scale_by_left,         ///< s *= the scale of left row r.
  scale,                 ///< s *= factor.
  scale_rows,            ///< s *= operand[r].
  scale_columns,         ///< s *= operand[c].
  add_columns,           ///< s += operand[c].
  add_matrix,            ///< s += factor * operand[r][c].
  add_codes,             ///< s += factor * (operand[r][c] - zero_point), for 8-bit codes.
  activate,              ///< s = activation(s).
  gate,                  ///< s = activation(s) * the sum in the other half of the columns.
  clamp,                 ///< To [min, max]. A NaN stays.

  // One of these is the last step, and writes the output.
  store,           ///< Rounds to the output's type.
  round_to_codes,  ///< Rounds with ties to even, and adds the zero point.
  /// Scales int32 by operand[c] in 64-bit integers, with ties upward, clamps, and adds the zero
  /// point.
  requantize_ties_up,
};

struct EpilogueStep {
  StepKind kind;
  Activation activation = Activation::none;
  DType dtype = DType::float32;  ///< Of `operand`.
  int32_t zero_point = 0;
  float min = 0;
  float max = 0;
  double factor[2] = {1, 0};  ///< Its real and imaginary parts.
  const std::byte* operand = nullptr;
  int64_t row_stride = 0;  ///< In bytes.
};

/// What an integer product knows of its operands, beside their products.
struct OperandSummaries {
  const int32_t* left_zero_points;
  const int32_t* left_totals;
  const float* left_scales;
  const void* column_sums;  ///< Of the sums' type.
};

struct SumsBlock {
  /// Steps overwrite these. A whole vector may be read and written from any sum on.
  Rows sums;
  const std::byte* other_half;  ///< For a gate. Its rows are as far apart as those of `sums`.
  OperandSummaries summaries;
  Rows out;
};

/// The commonest lists of steps, which a microkernel applies while its sums are in registers. They
/// come in this order, and a null pointer leaves a step out.
struct FusedEpilogue {
  const int32_t* left_zero_points;
  const void* column_sums;
  const int32_t* integer_bias;
  const float* left_scales;
  const float* column_scales;
  const float* bias;
  const std::byte* residual;  ///< float32, or else uint8 codes.
  int64_t residual_stride;
  bool coded_residual;  ///< Only integer sums can take one.
  int32_t residual_zero_point;
  float residual_scale;
  bool clamps;
  float min;
  float max;
  bool gives_codes;  ///< Or else float32. Only integer sums can give codes.
  int32_t zero_point;
  std::byte* out;
  int64_t out_stride;
};

}  // namespace opsmith
