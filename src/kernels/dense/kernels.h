#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/inline.h"
#include "base/rows.h"
#include "kernels/dispatch.h"
#include "opsmith/dense.h"
#include "simd/loops.h"

namespace opsmith {

/// The features of some samples, or their gradients. Each is a contiguous row.
struct FeatureRows {
  Rows dense;
  Rows sparse;             ///< Its rows are where each sample's features start.
  const int64_t* offsets;  ///< For each sparse feature, its distance from there in bytes.

  OPSMITH_INLINE std::byte* at(int64_t sample, int64_t feature) const {
    return feature == 0 ? dense.at(sample) : sparse.at(sample) + offsets[feature - 1];
  }
  OPSMITH_INLINE DType dtype(int64_t feature) const {
    return feature == 0 ? dense.dtype : sparse.dtype;
  }
};

/// Where the interaction keeps one sample in its scratch memory, counted in floats.
struct InteractionLayout {
  /// `count` includes the dense feature.
  OPSMITH_INLINE InteractionLayout(int64_t count, int64_t columns)
      : features(count),
        width(columns),
        outputs(width + features * (features - 1) / 2),
        rows(features + 4),
        stride(round_up(width, simd::max_lanes)),
        pairs_stride(round_up(features + 4, simd::max_lanes) + simd::max_lanes),
        results(rows * stride),
        pairs(2 * results),
        output(pairs + rows * pairs_stride),
        size(output + round_up(outputs, simd::max_lanes) + simd::max_lanes) {}

  int64_t features, width, outputs;
  int64_t rows;  ///< A last tile reaches past the features.
  int64_t stride, pairs_stride;
  /// The features come first. Then come their gradients, a square of pairs, and the output's row.
  int64_t results, pairs, output, size;
};

struct InteractionTask {
  InteractionLayout layout;
  FeatureRows features;
  Rows output;            ///< In a backward pass, this is its gradient.
  FeatureRows gradients;  ///< Only in a backward pass.
  int64_t first;
  int64_t last;
  float* scratch;  ///< It is zeros before a worker's first task, and kept for its next.
};

/// Takes a gradient through the elementwise step at a layer's end. All `Rows` have one type.
struct GradientRows {
  Rows gradient;
  DenseActivation activation;
  /// The activation's result. In a cross layer it is the first input, which is the step's slope.
  Rows other;
  Rows factors;         ///< Only a cross layer has these.
  Rows first_gradient;  ///< A cross layer writes the gradient times its factors here.
  float* out;           ///< The gradient of the layer's sums, or null if that is `gradient`.
  int64_t out_stride;   ///< In floats.
  float* column_sums;   ///< It gets their sum over the rows, and has room for whole vectors.
};

struct DenseKernels {
  void (*interact)(const InteractionTask& task);
  void (*interact_backward)(const InteractionTask& task);
  void (*through_last_step)(const GradientRows& rows);
  /// Adds up float32 rows in order, and writes the one row of `out`.
  void (*sum_rows)(const Rows& rows, const Rows& out);
};

OPSMITH_DISPATCH(DenseKernels, dense_kernels)

}  // namespace opsmith
