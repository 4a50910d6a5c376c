#pragma once

// One tile of jagged attention: which of its scores are seen, and its products, which run on the
// microkernel of the matrix products and leave out what is not.

#include <cstdint>

#include "kernels/attention/kernels.h"
#include "kernels/gemm/kernels.h"
#include "ops/attention/jagged_batch.h"
#include "ops/attention/panels.h"

namespace opsmith::ops::attention {

/// Floats in a worker's scratch memory, whose rows have room for whole panels.
struct Matrix {
  float* data;
  int64_t stride;  ///< In floats.

  float* row(int64_t r) const { return data + r * stride; }
};

// A line more than they need, so that rows do not all fall into a few sets of the cache.
inline constexpr int64_t scores_stride = tile_keys + 16;
inline constexpr int64_t transposed_scores_stride = tile_queries + 16;

class JaggedTile {
 public:
  JaggedTile(const FloatKernels& kernels, const Sequence& sequence, const Range& queries,
             const Range& keys);

  int64_t queries() const { return queries_; }
  /// Up to the last that any of its queries sees.
  int64_t keys() const { return keys_; }
  const SeenKeys* seen() const { return seen_; }

  /// scores = left * right, where `left` has a row for each query and `right` a column for each
  /// key. It writes at least the whole vectors from a query's first key to its last.
  void score(const Matrix& left, const Panels& right, float* scores) const;
  /// sums += weights * right, where `right` has a row for each key.
  void add_to_queries(const float* weights, const Panels& right, const Matrix& sums) const;
  /// sums += weights^T * right, where `right` has a row for each query. `spare` has room for the
  /// transposed weights.
  void add_to_keys(const float* weights, const Panels& right, const Matrix& sums,
                   float* spare) const;

 private:
  Range queries_that_see(const Range& keys) const;
  void multiply(Tiles& tiles, int64_t columns) const;
  /// Each strip of `rows` takes only its range of `steps`.
  void add_strips(const Matrix& left, int64_t rows, const Range* steps, const Panels& right,
                  const Matrix& sums) const;

  const FloatKernels& kernels_;
  const Microkernel& kernel_;
  int64_t queries_;
  int64_t keys_ = 0;
  SeenKeys seen_[tile_queries];
  /// For each strip, which is as many queries as the microkernel has rows: the keys they see.
  Range strips_[tile_queries / 2];
};

}  // namespace opsmith::ops::attention
