#pragma once

#include <cstdint>

#include "opsmith/context.h"
#include "opsmith/view.h"

namespace opsmith {

/// Pulls each cache line of rows `ids` (int64) of the contiguous matrix `table` from memory, and
/// does nothing else. Timing it gives the machine's random-row bandwidth, the limit that lookups
/// are judged against. Returns the sum of every 64th byte of those rows, from each row's first.
int64_t probe_rows(const Context& context, ConstView table, ConstView ids);

}  // namespace opsmith
