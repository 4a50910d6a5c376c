#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/arguments.h"

namespace opsmith::gpu {

/// Carries a call's small tables inside a launch. A copy from pageable memory may wait for the
/// stream, and a graph could not record it.
struct StoreWords {
  static constexpr int64_t capacity = most_argument_bytes / sizeof(uint64_t);

  uint64_t* to;
  int64_t count;
  uint64_t words[capacity];
};

struct Compact {
  const std::byte* from;
  std::byte* to;
  StridedLayout layout;
};

}  // namespace opsmith::gpu
