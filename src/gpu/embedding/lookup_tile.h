#pragma once

// A lookup's tile: a run of one segment's bags and a slice of their columns, which one block takes.
// This file finds the tile's bags, and reports what is wrong with them.

#include "gpu/dialect.h"

#include "gpu/embedding/batch.h"

namespace opsmith::gpu {

/// One group would keep its block waiting for a longer bag than this, so a crew shares it.
inline constexpr int longest_unshared_bag = 96;

/// It lives in shared memory. Were it in the launch's arguments, the compiler would keep most of it
/// in each thread's registers, and half as many threads would fit a multiprocessor.
struct LookupTile {
  OPSMITH_DEVICE int length_of(int bag) const { return starts[bag + 1] - starts[bag]; }
  OPSMITH_DEVICE bool is_long(int bag) const { return length_of(bag) > longest_unshared_bag; }

  /// The row that `id` reads. It is `no_row`, or a bad one, if it is outside the table.
  OPSMITH_DEVICE int64_t row_for(const Batch& batch, int64_t id) const {
    id = repaired_id(batch, segment.bags, id);
    const IndexArray& remapping = segment.table.remapping;
    return id == no_row || remapping.data == nullptr ? id : remapping[id];
  }
  OPSMITH_DEVICE bool is_bad_row(int64_t row) const {
    return row != no_row && !below(row, segment.table.rows.count);
  }

  LookupSegment segment;
  std::byte* output;  ///< The first bag's row.
  int bags;
  int slice;
  int starts[most_tile_bags + 1];  ///< Where each bag's ids start, and then where the last ends.
  float scales[most_tile_bags];    ///< Only under mean pooling.
};

/// Without pooling each id is a bag, which is empty if the id comes before the first offset.
OPSMITH_DEVICE void list_single_ids(const Batch& batch, int64_t first, int count,
                                    LookupTile& tile) {
  const auto first_in_a_bag = static_cast<int>(clamped_offset(batch, 0));
#pragma unroll 1
  for (int i = thread_in_block(); i <= count; i += block_threads) {
    const int id = static_cast<int>(first) + i;
    tile.starts[i] = id > first_in_a_bag ? id : first_in_a_bag;
  }
  __syncthreads();
}

/// Returns whether any of the bags is long. Bad offsets leave them all empty.
OPSMITH_DEVICE bool list_bags(const Batch& batch, int64_t first, int count, bool reports,
                              LookupTile& tile) {
  bool bad = false, any_long = false;
#pragma unroll 1
  for (int i = thread_in_block(); i < count; i += block_threads) {
    const GivenBag bag(batch, first + i);
    if (reports) bag.check();
    const int64_t length = bag.valid() ? bag.end() - bag.start : 0;
    bad |= !bag.valid();
    any_long |= length > longest_unshared_bag;
    tile.starts[i] = static_cast<int>(bag.start);
    if (i == count - 1) tile.starts[count] = static_cast<int>(bag.end());
    if (batch.pooling == Pooling::mean) tile.scales[i] = scale_of_mean(length);
  }
  if (!__syncthreads_or(bad || any_long)) return false;
  if (!__syncthreads_or(bad || may_overlap_other_bags(batch, first, first + count))) return true;
#pragma unroll 1
  for (int i = thread_in_block(); i <= count; i += block_threads) tile.starts[i] = 0;
  __syncthreads();
  return false;
}

OPSMITH_DEVICE void report_bad_ids(const Batch& batch, const LookupTile& tile) {
  const BagSegment& segment = tile.segment.bags;
#pragma unroll 1
  for (int64_t i = int64_t{tile.starts[0]} + thread_in_block(); i < tile.starts[tile.bags];
       i += block_threads) {
    check_id(batch, segment, i);
    const int64_t row = tile.row_for(batch, batch.ids[i]);
    if (!tile.is_bad_row(row)) continue;
    report(batch.faults, Severity::fatal, IndexFault::remapping, segment.table,
           repaired_id(batch, segment, batch.ids[i]), row, tile.segment.table.rows.count);
  }
}

/// Makes `tile` each of this block's tiles of a segment in turn, and calls `sum(has long bags)`,
/// which returns whether its thread met a bad id.
template <class Sum>
OPSMITH_DEVICE void for_each_tile(const Batch& batch, const LookupSegment& given, LookupTile& tile,
                                  const Sum& sum) {
  if (thread_in_block() == 0) tile.segment = given;
  __syncthreads();
  const LookupSegment& segment = tile.segment;
  const bool pooled = batch.pooling != Pooling::none;
  if (!pooled) {
    for_each_by_thread(segment.bags.bags,
                       [&](int64_t i) { GivenBag(batch, segment.bags.first_bag + i).check(); });
  }
#pragma unroll 1
  for (uint32_t number = blockIdx.x;; number += gridDim.x) {
    const int64_t first_bag = segment.bags.first_bag;
    int64_t begin = 0, end = segment.bags.bags;
    if (!pooled) {
      // However bad the offsets are, the segments' ranges cover every row of the output.
      begin = first_bag == 0 ? 0 : clamped_offset(batch, first_bag);
      end = clamped_offset(batch, first_bag + end);
    }
    const int64_t most = int64_t{1} << segment.tile_shift();
    const int64_t first = begin + number / segment.slices * most;
    if (first >= end) break;
    const auto count = static_cast<int>(end - first < most ? end - first : most);
    const auto slice = static_cast<int>(number % segment.slices);
    if (thread_in_block() == 0) {
      tile.output = segment.bags.output + first * segment.bags.output_stride;
      tile.bags = count;
      tile.slice = slice;
    }
    if (!pooled) list_single_ids(batch, first, count, tile);
    // Of the tiles that cover the same bags, only the first reports their faults.
    const bool has_long_bags =
        pooled && list_bags(batch, first_bag + first, count, slice == 0, tile);
    const bool faulty = sum(has_long_bags);
    if (!__syncthreads_or(faulty && tile.slice == 0)) continue;
    report_bad_ids(batch, tile);
    __syncthreads();
  }
  __syncthreads();
}

}  // namespace opsmith::gpu
