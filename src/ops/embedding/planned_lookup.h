#pragma once

// What the plans of float and of quantized lookups share.

#include <functional>

#include "ops/embedding/batch.h"
#include "runtime/planner.h"

namespace opsmith::ops::embedding {

/// Looks up one piece into its rows of the output.
using PieceLookup = std::function<void(const Task&, const Piece&, const Bags&, const Rows& out)>;

struct PlannedLookup {
  Shapes tables;
  const EmbeddingBatch& batch;
  const View& out;
  const EmbeddingOptions& options;
  Pruning pruning = Pruning::refused;
  int64_t scratch_bytes = 0;  ///< That `look_up` needs of each worker.
};

/// Adds the phases that check a run's offsets and ids, and then call `look_up`. Returns the shape,
/// which the plan keeps, and whose tables' names are its own.
const BatchShape& add_lookup(Planner& planner, PlannedLookup lookup, PieceLookup look_up);

}  // namespace opsmith::ops::embedding
