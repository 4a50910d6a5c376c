#pragma once

// What a batch's shapes alone decide: whose bags are where, in the input and in the output.

#include <cstdint>
#include <vector>

#include "base/check.h"
#include "ops/embedding/tables.h"
#include "opsmith/embedding.h"

namespace opsmith::ops::embedding {

/// Consecutive bags of one feature whose output rows are evenly spaced: all of them, or one rank's.
struct Segment {
  int64_t feature;
  int64_t table;
  int64_t first_bag;
  int64_t bags;
  int64_t first_sample;  ///< Of the first bag, within its feature.
  int64_t output_start;  ///< The first bag's column, or its position in a flat output.
};

struct Layout {
  Layout(const Check& check, const Shapes& tables, const EmbeddingBatch& batch,
         const EmbeddingOptions& options);

  void check_output(const Check& check, const ConstView& out) const;
  void check_gradient(const Check& check, const ConstView& gradient) const;
  /// Of `embedding_sample_weights_gradient`. An absent view passes.
  void check_feature_flags(const Check& check, const ConstView& feature_requires_grad) const;

  int64_t features;
  std::vector<Segment> segments;  ///< In bag order.
  Dims output_shape;
};

/// A segment's rows of `output`, which has the output's shape and contiguous rows. Without pooling
/// they start at the first id's. Write through them only if the view was writable.
Rows segment_rows(const Shapes& tables, const Segment& segment, const ConstView& output);

}  // namespace opsmith::ops::embedding
