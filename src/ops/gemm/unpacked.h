#pragma once

// Products of plain matrices with any strides, or of batches of them.
//
// A complex product is a real one of twice the depth and twice the columns: the left operand is
// read as pairs, and each right number b becomes the rows (re b, im b) and (-im b, re b).

#include <vector>

#include "ops/gemm/engine.h"

namespace opsmith::ops::gemm {

/// With its last two axes exchanged.
Array transposed(const Array& matrix);

struct UnpackedProduct {
  /// [m, k] and [k, n]: floats, complex numbers, int8, or int32 that holds four int8 along k.
  Array a;
  Array b;
  int64_t batch = 1;
  int64_t first_row = 0;  ///< Of `a`, with `rows` from there on.
  int64_t rows;
  int64_t columns;  ///< Those of `b`, or half of them if the epilogue has a gate.
  bool conjugate_a = false;
  bool conjugate_b = false;
};

/// The type of such a product's sums.
DType sums_of(DType operands);

/// `steps` follow whatever makes the sums those of a times b.
void add_unpacked_product(Planner& planner, const UnpackedProduct& operands,
                          std::vector<PlannedStep> steps, const StepOperand& out);

}  // namespace opsmith::ops::gemm
