#pragma once

#include <cstdint>

#include "base/inline.h"

namespace opsmith {

OPSMITH_INLINE constexpr int64_t divide_up(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

OPSMITH_INLINE constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return divide_up(value, multiple) * multiple;
}

/// Where part `part` starts when `count` items are shared evenly among `parts`.
OPSMITH_INLINE constexpr int64_t part_start(int64_t count, int64_t parts, int64_t part) {
  return count / parts * part + count % parts * part / parts;
}

/// Whether 0 <= value < limit, for a limit that is not negative, in one comparison.
OPSMITH_INLINE constexpr bool below(int64_t value, int64_t limit) {
  return static_cast<uint64_t>(value) < static_cast<uint64_t>(limit);
}

}  // namespace opsmith
