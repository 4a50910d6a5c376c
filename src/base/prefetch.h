#pragma once

#include <cstdint>

#include "base/inline.h"

namespace opsmith {

inline constexpr int64_t cache_line = 64;

/// The numbers are those of `__builtin_prefetch`.
enum class CacheLevel : uint8_t { second = 2, first = 3 };

/// Starts loading every cache line of [data, data + bytes). The range need not be valid memory.
/// A stream of rows goes to L2, which made skewed lookups about a tenth faster than L1 on Zen 3.
/// The few rows of a small request go to L1, which on Zen 5 took a third off their lookup.
template <CacheLevel level = CacheLevel::second>
OPSMITH_INLINE void prefetch(const void* data, int64_t bytes) {
  // As an integer, since the address of an unchecked id may wrap around.
  const auto line_at = [data](int64_t offset) OPSMITH_INLINE_LAMBDA {
    return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + offset);
  };
  for (int64_t offset = 0; offset < bytes; offset += cache_line)
    __builtin_prefetch(line_at(offset), 0, static_cast<int>(level));
  // A range that does not start on a line can end on one more.
  __builtin_prefetch(line_at(bytes - 1), 0, static_cast<int>(level));
}

/// How many rows ahead to prefetch so that enough lines are in flight to hide memory latency.
OPSMITH_INLINE int64_t prefetch_distance(int64_t row_bytes) {
  // Anything from 4 to 16 KiB measured the same on Zen 3; 2 KiB was slower.
  constexpr int64_t bytes_in_flight = 6144;
  constexpr int64_t nearest = 4;
  constexpr int64_t furthest = 32;
  const int64_t rows = bytes_in_flight / (row_bytes > 0 ? row_bytes : 1);
  return rows < nearest ? nearest : rows > furthest ? furthest : rows;
}

}  // namespace opsmith
