#pragma once

#include "base/check.h"
#include "opsmith/serving.h"

namespace opsmith::ops::serving {

/// Fails if encoding `values`, float rows, as the fp8 `type` would saturate one of them.
void check_fp8_range(const Check& check, const Context& context, const ConstView& values,
                     const RowType& type);

}  // namespace opsmith::ops::serving
