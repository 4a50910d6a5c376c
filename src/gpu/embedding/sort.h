#pragma once

// A pass of the radix sort: count each tile's digits, sum the counts, and move the keys.
// Thread d of a block keeps the books for digit d.

#include "gpu/dialect.h"

#include "gpu/embedding/arguments.h"
#include "gpu/threads.h"

namespace opsmith::gpu {

static_assert(digit_values == block_threads);

OPSMITH_DEVICE uint32_t digit_of(const SortPass& pass, uint64_t key) {
  return key >> pass.shift & (digit_values - 1);
}

OPSMITH_DEVICE Scan<uint32_t> sum_block(uint32_t value) {
  return scan_block(value, [](uint32_t a, uint32_t b) { return a + b; });
}

OPSMITH_DEVICE void count_by_tile(const SortPass& pass) {
  __shared__ uint32_t counts[digit_values];
  const int64_t tiles = divide_up(pass.count, sort_tile_keys);
  for_each_by_block(tiles, [&](int64_t tile) {
    counts[thread_in_block()] = 0;
    __syncthreads();
#pragma unroll
    for (int first = 0; first < sort_tile_keys; first += block_threads) {
      const int64_t i = tile * sort_tile_keys + first + thread_in_block();
      if (i < pass.count) atomicAdd(&counts[digit_of(pass, pass.from[i])], 1U);
    }
    __syncthreads();
    pass.tile_counts[thread_in_block() * tiles + tile] = counts[thread_in_block()];
  });
}

/// Replaces each tile's count of a digit with that of the tiles before it.
OPSMITH_DEVICE void sum_over_tiles(const SortPass& pass) {
  const int64_t tiles = divide_up(pass.count, sort_tile_keys);
  for_each_by_block(digit_values, [&](int64_t digit) {
    uint32_t* counts = pass.tile_counts + digit * tiles;
    uint32_t total = 0;
    for (int64_t first = 0; first < tiles; first += block_threads) {
      const int64_t tile = first + thread_in_block();
      const auto scan = sum_block(tile < tiles ? counts[tile] : 0);
      if (tile < tiles) counts[tile] = total + scan.before;
      total += scan.total;
    }
    if (thread_in_block() == 0) pass.digit_counts[digit] = total;
  });
}

/// How many of the warp's earlier keys have this digit. `seen` counts those of earlier calls.
OPSMITH_DEVICE uint32_t rank_in_warp(bool present, uint32_t digit, uint32_t* seen) {
  uint32_t alike = ballot(present);
#pragma unroll
  for (int bit = 0; bit < digit_bits; ++bit) {
    const bool set = (digit >> bit & 1) != 0;
    const uint32_t votes = ballot(set);
    alike &= set ? votes : ~votes;
  }
  const uint32_t earlier = __popc(alike & ((1U << thread_in_block() % warp_lanes) - 1));
  const uint32_t before = seen[digit];
  sync_lanes(~0U);
  if (present && earlier == 0) seen[digit] = before + __popc(alike);
  sync_lanes(~0U);
  return before + earlier;
}

OPSMITH_DEVICE void move_by_digit(const SortPass& pass) {
  // Each warp takes a contiguous part of the tile, so that equal digits keep their order.
  constexpr int64_t rounds = sort_tile_keys / block_threads;
  __shared__ uint32_t places[block_warps][digit_values];
  const int thread = thread_in_block();
  const int warp = thread / warp_lanes;
  const int64_t tiles = divide_up(pass.count, sort_tile_keys);
  const uint32_t digit_start = sum_block(pass.digit_counts[thread]).before;

  for_each_by_block(tiles, [&](int64_t tile) {
    const int64_t first = tile * sort_tile_keys + warp * rounds * warp_lanes + thread % warp_lanes;
    const auto present = [&](int64_t round) { return first + round * warp_lanes < pass.count; };
    uint64_t keys[rounds];
    uint32_t ranks[rounds];
#pragma unroll
    for (int64_t r = 0; r < rounds; ++r)
      keys[r] = present(r) ? pass.from[first + r * warp_lanes] : 0;
    for (auto& of_warp : places) of_warp[thread] = 0;
    __syncthreads();
#pragma unroll
    for (int64_t r = 0; r < rounds; ++r)
      ranks[r] = rank_in_warp(present(r), digit_of(pass, keys[r]), places[warp]);
    __syncthreads();
    uint32_t place = digit_start + pass.tile_counts[thread * tiles + tile];
    for (auto& of_warp : places) {
      const uint32_t count = of_warp[thread];
      of_warp[thread] = place;
      place += count;
    }
    __syncthreads();
#pragma unroll
    for (int64_t r = 0; r < rounds; ++r) {
      if (present(r)) pass.to[places[warp][digit_of(pass, keys[r])] + ranks[r]] = keys[r];
    }
    __syncthreads();
  });
}

}  // namespace opsmith::gpu
