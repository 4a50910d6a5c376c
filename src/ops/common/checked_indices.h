#pragma once

// Vectors of positions, validated and made contiguous.

#include <cstdint>
#include <string_view>

#include "base/check.h"
#include "ops/common/contiguous.h"

namespace opsmith {

/// int32 or int64 values, each in [0, limit).
Contiguous checked_indices(const Check& check, const Context& context, std::string_view name,
                           const ConstView& view, int64_t limit);

/// At least one int32 or int64 value, ascending within [0, last].
Contiguous checked_offsets(const Check& check, const Context& context, std::string_view name,
                           const ConstView& view, int64_t last);

}  // namespace opsmith
