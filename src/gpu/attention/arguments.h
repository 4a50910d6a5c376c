#pragma once

#include <cstddef>
#include <cstdint>

#include "base/index_array.h"
#include "gpu/arguments.h"

namespace opsmith::gpu {

struct BlockMove {
  int64_t source;
  int64_t destination;
};

struct MovePlan {
  /// Without `cum_sum`, the two are the same array of pairs.
  IndexArray sources;
  IndexArray destinations;
  IndexArray cum_sum;
  int64_t source_count;
  int64_t move_count;
  int64_t blocks;
  BlockMove* moves;
  /// A hash set of the destinations, each as its move's number plus one. It starts as zeros.
  unsigned long long* claims;
  uint64_t claim_mask;
  FaultSink faults;
};

struct DenseCache {
  std::byte* data;
  int64_t stride;
  int64_t block_bytes;
  int unit;  ///< The largest power of two, up to 16, that divides the other three.
};

/// A warp copies this many units at a time.
inline constexpr int piece_units = 4 * warp_lanes;

struct CopyDenseBlocks {
  const DenseCache* caches;
  int64_t cache_count;
  const BlockMove* moves;
  int64_t move_count;
  FaultSink faults;
};

struct CopyStridedBlocks {
  std::byte* data;
  int64_t stride;
  StridedLayout block;
  const BlockMove* moves;
  int64_t move_count;
  FaultSink faults;
};

}  // namespace opsmith::gpu
