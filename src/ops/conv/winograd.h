#pragma once

// Winograd's F(4x4, 3x3) for float32 images: 36 products for each tile of 16 outputs, where the
// direct way has 144.
//
// A tile's 6 x 6 inputs are transformed, and so is each filter. Each of the 36 positions is then a
// matrix product over the channels, and their sums are transformed back. The filters are
// transformed a few channels at a time as they are needed: kept, they would take four times the
// memory, and reading that costs more than transforming them again.

#include "ops/conv/geometry.h"
#include "ops/gemm/finishing.h"

namespace opsmith::ops::conv {

/// It depends only on the shapes, so that the result does not depend on the threads.
bool winograd_pays(const ConstView& x, const Dims& out, const Convolution& convolution);

struct WinogradCall {
  Array x;  ///< Contiguous.
  const gemm::PackedWeights& weights;
  Dims out;
  Window window;
};

/// The transforms mix a tile's inputs, so a NaN or an infinity would spread to outputs whose
/// windows do not hold it. A run that finds one, or a number so large that it might become one,
/// takes the phases that `add_direct` adds instead.
void add_winograd(Planner& planner, const WinogradCall& call, const gemm::Finishing& finishing,
                  const gemm::LayerArrays& arrays, FunctionRef<void()> add_direct);

}  // namespace opsmith::ops::conv
