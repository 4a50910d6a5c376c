#pragma once

#include "kernels/elementwise/codec.h"
#include "runtime/planner.h"

namespace opsmith::ops::elementwise {

/// Adds the phases that round floats, which broadcast, into an array of this format.
void add_conversion(Planner& planner, const Array& from, const Array& to, const RealFormat& format);

}  // namespace opsmith::ops::elementwise
