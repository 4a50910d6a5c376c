#pragma once

#include <memory>

#include "ops/gemm/engine.h"

namespace opsmith::ops::gemm {

/// Adds a phase that prepares the panels of `slab` into `memory`, and returns the operand that
/// reads them there. The slab starts at the edge of a panel.
std::shared_ptr<const Right> keep_panels(Planner& planner, const Product& slab,
                                         std::shared_ptr<const Right> source, Place memory);

}  // namespace opsmith::ops::gemm
