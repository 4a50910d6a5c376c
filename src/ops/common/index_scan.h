#pragma once

// The fast half of validation: branch-free scans that only say whether anything is wrong.
// Finding what is wrong is left to a plain loop that runs when they fail.

#include <cstdint>

#include "base/index_array.h"
#include "opsmith/context.h"

namespace opsmith {

/// Whether low <= values[i] < limit for each i in [begin, end). `low` is 0 or -1.
bool all_within(IndexArray values, int64_t begin, int64_t end, int64_t low, int64_t limit);

/// Whether `count` values start at zero or above and never decrease.
bool ascending(const Context& context, IndexArray values, int64_t count);

/// Whether the values from `begin` to `end`, both included, ascend, given that the first is not
/// negative.
bool ascend(IndexArray values, int64_t begin, int64_t end);

}  // namespace opsmith
