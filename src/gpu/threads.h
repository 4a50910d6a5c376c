#pragma once

// Dividing work among a grid, and what its threads compute together.

#include "gpu/dialect.h"

namespace opsmith::gpu {

OPSMITH_DEVICE int thread_in_block() { return static_cast<int>(threadIdx.x); }

/// Calls `body(i)` for this block's share of [0, count), along the grid's first axis.
template <class Body>
OPSMITH_DEVICE void for_each_by_block(int64_t count, const Body& body) {
  for (int64_t i = blockIdx.x; i < count; i += gridDim.x) body(i);
}

/// The same along its second axis.
template <class Body>
OPSMITH_DEVICE void for_each_by_layer(int64_t count, const Body& body) {
  for (int64_t i = blockIdx.y; i < count; i += gridDim.y) body(i);
}

/// A block's own `T`, which starts with any bits. A `__shared__` one could have no constructor.
template <class T>
OPSMITH_DEVICE T& block_memory() {
  alignas(T) __shared__ unsigned char bytes[sizeof(T)];
  return *reinterpret_cast<T*>(bytes);
}

/// 2^`shift` neighbouring threads that work on one item.
struct Group {
  int shift;

  OPSMITH_DEVICE int size() const { return 1 << shift; }
  OPSMITH_DEVICE int lane() const { return thread_in_block() & (size() - 1); }
  /// Among the groups of its block.
  OPSMITH_DEVICE int number() const { return thread_in_block() >> shift; }

  /// Calls `body(i)` for the group's share of [begin, end).
  template <class Body>
  OPSMITH_DEVICE void for_each(int64_t begin, int64_t end, const Body& body) const {
    const int64_t per_block = block_threads >> shift;
    for (int64_t i = begin + blockIdx.x * per_block + number(); i < end;
         i += gridDim.x * per_block) {
      body(i);
    }
  }

  // For groups no larger than a warp.

  OPSMITH_DEVICE uint32_t lanes() const {
    return ~0U >> (warp_lanes - size()) << (thread_in_block() % warp_lanes - lane());
  }
  /// Every lane gets the same bits.
  OPSMITH_DEVICE float sum(float value) const {
    for (int distance = size() / 2; distance > 0; distance /= 2) {
      value += shuffle_xor(lanes(), value, distance);
    }
    return value;
  }
};

template <class Body>
OPSMITH_DEVICE void for_each_by_thread(int64_t count, const Body& body) {
  Group{0}.for_each(0, count, body);
}

template <class T>
struct Scan {
  T before;  ///< Of the earlier threads' values.
  T total;
};

/// Combines the values of a whole block. Zero must be neutral.
template <class T, class Combine>
OPSMITH_DEVICE Scan<T> scan_block(T value, const Combine& combine) {
  __shared__ T warp_totals[block_warps];
  const int warp = thread_in_block() / warp_lanes;
  T before = 0;
  for (int distance = 1; distance < warp_lanes; distance *= 2) {
    const T other_half = shuffle_xor(~0U, value, distance);
    if ((thread_in_block() & distance) != 0) before = combine(before, other_half);
    value = combine(value, other_half);
  }
  if (thread_in_block() % warp_lanes == 0) warp_totals[warp] = value;
  __syncthreads();
  T total = 0;
  for (int other = 0; other < block_warps; ++other) {
    if (other == warp) before = combine(before, total);
    total = combine(total, warp_totals[other]);
  }
  __syncthreads();
  return {before, total};
}

/// Whether every other block has been here. If so, their earlier writes have landed.
OPSMITH_DEVICE bool is_last_block(uint32_t* arrivals) {
  __shared__ bool last;
  __threadfence();
  __syncthreads();
  if (thread_in_block() == 0) last = atomicAdd(arrivals, 1U) == gridDim.x - 1;
  __syncthreads();
  __threadfence();
  return last;
}

}  // namespace opsmith::gpu
