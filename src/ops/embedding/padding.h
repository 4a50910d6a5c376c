#pragma once

// Rewriting a checked batch so that kernels never meet the id of a padding row.

#include <cstdint>
#include <vector>

#include "base/index_array.h"
#include "ops/embedding/layout.h"

namespace opsmith::ops::embedding {

/// The arrays keep their lengths. What stays in bags lies at their ends, after `offsets[0]`.
struct UnpaddedBatch {
  std::vector<int64_t> ids;
  std::vector<int64_t> offsets;
  std::vector<float> sample_weights;
  std::vector<uint8_t> kept;  ///< Whether each of the given ids is still in a bag.
};

/// Shortens the bags, so that a mean counts only real ids. `sample_weights` may be null.
UnpaddedBatch remove_padding(const Shapes& tables, const Layout& layout, IndexArray ids,
                             IndexArray offsets, const float* sample_weights, int64_t id_count);

/// The ids with `no_row` for padding. Without pooling an id's position is its row of the output,
/// so it cannot move.
std::vector<int64_t> blank_padding(const Shapes& tables, const Layout& layout, IndexArray ids,
                                   IndexArray offsets, int64_t id_count);

}  // namespace opsmith::ops::embedding
