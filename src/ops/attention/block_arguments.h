#pragma once

// What the shapes of a block copy's arguments must be, on any device.

#include <algorithm>
#include <cstdint>
#include <span>

#include "base/check.h"
#include "ops/common/bytes.h"

namespace opsmith::ops::attention {

/// Also checks them.
inline int64_t blocks_of(const Check& check, std::span<const View> caches) {
  for (const View& cache : caches) {
    check.that(cache.rank() >= 1, "a cache needs an axis of blocks, got shape {}", cache.shape());
    check.that(cache.size(0) == caches[0].size(0),
               "the caches must have equally many blocks, got shapes {} and {}", caches[0].shape(),
               cache.shape());
    check.writable("a cache", cache);
  }
  return caches.empty() ? INT64_MAX : caches[0].size(0);
}

/// Whether a block is one run of memory, in whatever order of its axes.
inline bool has_dense_blocks(const View& cache) {
  int64_t last = 0;
  for (int axis = 1; axis < cache.rank(); ++axis)
    last += (cache.size(axis) - 1) * std::max<int64_t>(cache.stride(axis), 0);
  return (last + 1) * size_of(cache.dtype()) == row_bytes(cache);
}

inline void check_block_mapping(const Check& check, const ConstView& block_mapping) {
  check.rank("block_mapping", block_mapping, 2);
  check.shape("block_mapping", block_mapping, {block_mapping.size(0), 2});
  check.index_dtype("block_mapping", block_mapping);
}

inline void check_block_lists(const Check& check, const ConstView& src_block_indices,
                              const ConstView& dst_block_indices, const ConstView& cum_sum) {
  check.index_vector("src_block_indices", src_block_indices);
  check.index_vector("dst_block_indices", dst_block_indices);
  check.index_vector("cum_sum", cum_sum);
  check.shape("cum_sum", cum_sum, src_block_indices.shape());
}

}  // namespace opsmith::ops::attention
