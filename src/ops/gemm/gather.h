#pragma once

#include "ops/gemm/packed_weights.h"
#include "runtime/planner.h"

namespace opsmith::ops::gemm {

/// Adds the phase of `gather_weights`. `rows` is contiguous, and its values have been checked.
void add_gathered_rows(Planner& planner, const PackedWeights& weights, const Array& rows,
                       const Array& out);

}  // namespace opsmith::ops::gemm
