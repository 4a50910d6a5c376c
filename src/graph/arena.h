#pragma once

#include <cstdint>
#include <span>

namespace opsmith::graph {

/// Memory that is needed from one call to another, both included.
struct Lifetime {
  int64_t bytes;
  int64_t first;
  int64_t last;
  int64_t offset = 0;
};

/// Gives each an offset, on a cache line, so that those needed together do not overlap. They come
/// in the order of their first calls. Returns the bytes that all of them take.
int64_t place_in_arena(std::span<Lifetime> lifetimes);

}  // namespace opsmith::graph
