#pragma once

// Depthwise convolution with a 3 x 3 filter, which is most of that in any network. It makes two
// rows of outputs at a time, with the kernels of kernels/conv/sliding_window.h.

#include "ops/conv/depthwise.h"

namespace opsmith::ops::conv {

bool can_slide(const gemm::PackedWeights& weights, const Convolution& convolution, bool integers);

/// The plan must keep the filter and the epilogue.
void add_sliding(Planner& planner, const DepthwiseCall& call, const DepthwiseFilter& filter,
                 const gemm::Epilogue& epilogue);

}  // namespace opsmith::ops::conv
