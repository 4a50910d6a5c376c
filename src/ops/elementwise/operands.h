#pragma once

#include <string_view>

#include "base/check.h"
#include "kernels/elementwise/codec.h"
#include "opsmith/scaled_view.h"

namespace opsmith::ops::elementwise {

RealFormat checked_format(const Check& check, std::string_view name, const ConstScaledView& view);

/// Floats of one type, or codes of either.
void check_alike(const Check& check, std::string_view name, const ConstView& view,
                 const ConstView& out);

/// The view with this shape, repeating along the axes that it lacks.
ConstView broadcast(const Check& check, std::string_view name, const ConstView& view,
                    const Dims& shape);

/// From 0 to `rank` - 1.
int checked_axis(const Check& check, int64_t axis, int rank);

}  // namespace opsmith::ops::elementwise
