#pragma once

// Turning batches inside out: from "the rows of each bag" to "the bags of each row".

#include <cstdint>
#include <span>
#include <vector>

#include "ops/common/radix_sort.h"
#include "ops/embedding/batch.h"
#include "runtime/scratch.h"

namespace opsmith::ops::embedding {

struct CheckedGradient {
  CheckedBatch batch;
  Contiguous gradient;
};

/// Every occurrence of one table's rows, as `Occurrences` describes them.
struct TableOccurrences {
  SortBuffers<uint64_t> keys;
  GradientSource* sources;
  int source_bits;
  int row_bits;
};

inline constexpr int64_t bytes_per_occurrence = 2 * sizeof(uint64_t) + sizeof(GradientSource);

/// Lists each table's occurrences by row, and within a row in the order of the input. That order
/// is what makes the sums independent of the number of threads. Ids that name no row are left out.
std::vector<TableOccurrences> sort_occurrences(const Check& check, const Context& context,
                                               Tables tables,
                                               std::span<const CheckedGradient> gradients,
                                               Scratch& scratch);

}  // namespace opsmith::ops::embedding
