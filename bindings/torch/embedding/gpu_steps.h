#pragma once

// Counting an optimizer's steps on the host, while only the GPU knows which of them were refused.

#include <span>

#include "bridge.h"
#include "opsmith/embedding.h"
#include "placement.h"

namespace opsmith::bindings {

/// Takes the step after the one that `step` holds, whatever `optimizer.step` is, and counts it.
/// Under deferred checks a refused step stays counted until `_uncount_refused_steps` runs.
void take_step(const OnGpu& on, const Tensor& step, std::span<const BatchGradient> gradients,
               std::span<const EmbeddingTable> tables, EmbeddingOptimizer optimizer,
               const EmbeddingOptions& options);

}  // namespace opsmith::bindings
