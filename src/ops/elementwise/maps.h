#pragma once

#include "kernels/elementwise/codec.h"
#include "runtime/planner.h"

namespace opsmith::ops::elementwise {

/// Adds the phases that round floats, which broadcast, into an array of this format.
void add_conversion(Planner& planner, const Array& from, const Array& to, const RealFormat& format);

/// Adds a phase that refuses contiguous int32 or int64 unless all are from 0 to `limit` - 1.
void add_index_check(Planner& planner, const Array& indices, int64_t limit);

}  // namespace opsmith::ops::elementwise
