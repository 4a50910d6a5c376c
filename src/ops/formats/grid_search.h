#pragma once

// The search for the scale and offset that fit a group of weights best.

#include <cstdint>
#include <vector>

#include "base/rows.h"
#include "kernels/formats/kernels.h"
#include "opsmith/context.h"

namespace opsmith {

/// The values (code + offset) * scale, for each code less the zero point.
struct Grid {
  float scale;
  float offset;
};

/// The importance of each column, by the inverse of its variance. All are positive, and at most 1.
std::vector<float> inverse_variances(const Context& context, const Rows& weights);

/// The grid with the least weighted squared error that was found. It is never worse than `plain`,
/// which spans the group's range. `stored` is the dtype that must hold its numbers. Zero stays on
/// the grid if the group holds one, so pruned weights stay pruned.
Grid best_grid(const FormatKernels& kernels, const WeightGroup& group, const Grid& plain,
               bool has_offsets, DType stored);

}  // namespace opsmith
