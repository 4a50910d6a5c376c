#pragma once

#include "gpu/arguments.h"
#include "ops/embedding/tables.h"

namespace opsmith::gpu {

/// Throws the fatal fault, if there is one. `tables`, which may be empty, lends its names.
BoundsReport report_of(const FaultRecords& records, const embedding::Shapes& tables);

}  // namespace opsmith::gpu
