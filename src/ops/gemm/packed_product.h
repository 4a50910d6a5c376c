#pragma once

// The product of left rows with packed weights, which both linear layers and convolutions are.

#include <memory>
#include <vector>

#include "ops/gemm/finishing.h"
#include "ops/gemm/left.h"
#include "ops/gemm/packed_weights.h"

namespace opsmith::ops::gemm {

/// The sizes are as in `Product`.
struct PackedProduct {
  const PackedWeights& weights;
  std::shared_ptr<const RowSource> source;
  bool integers;
  CodeMeaning meaning{};  ///< For a source of codes.
  int64_t rows;
  int64_t columns;
  int64_t first_column = 0;
  int64_t groups = 1;
  std::vector<Part> parts{};
};

void add_packed_product(Planner& planner, PackedProduct operands, const Finishing& finishing,
                        const LayerArrays& arrays);

/// For a matrix of floats that is quantized with a scale for each block, and weights that take
/// that.
void add_block_product(Planner& planner, PackedProduct operands, const Finishing& finishing,
                       const LayerArrays& arrays);

/// Fills in the sums of the columns of weights that take integers, by multiplying a row of ones.
void sum_columns(const Context& context, const View& packed);

}  // namespace opsmith::ops::gemm
