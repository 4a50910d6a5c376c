#pragma once

// Moving bytes into and out of messages.

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "runtime/tasks.h"

namespace opsmith::ops::collective {

/// Small enough that a ring of them, and what is read beside it, stay in the second-level cache.
inline constexpr int64_t chunk_bytes = 128 << 10;

inline void copy_bytes(const Context& context, const std::byte* from, int64_t bytes,
                       std::byte* to) {
  for_each_range(context, bytes, 2, [&](int64_t first, int64_t last) {
    std::memmove(to + first, from + first, last - first);
  });
}

}  // namespace opsmith::ops::collective
