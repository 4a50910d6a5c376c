#pragma once

// Checking a batch's offsets and ids, and finding an id's bag.

#include "gpu/dialect.h"

#include "base/search.h"
#include "gpu/embedding/arguments.h"
#include "gpu/faults.h"
#include "gpu/threads.h"

namespace opsmith::gpu {

template <class... Values>
OPSMITH_DEVICE void report_in_mode(const FaultSink& faults, BoundsCheck mode, IndexFault fault,
                                   Values... values) {
  if (mode == BoundsCheck::ignore) return;
  report(faults, mode == BoundsCheck::fatal ? Severity::fatal : Severity::repaired, fault,
         values...);
}

OPSMITH_DEVICE bool is_bag(int64_t start, int64_t end, int64_t id_count) {
  return 0 <= start && start <= end && end <= id_count;
}

/// Each offset becomes the largest so far, within the ids. One block does it all, since it is rare.
OPSMITH_DEVICE void repair_offsets(const CheckOffsets& task) {
  const auto larger = [](long long a, long long b) { return a > b ? a : b; };
  if (thread_in_block() == 0 && task.given[task.bags] != task.id_count) {
    report_in_mode(task.faults, task.mode, IndexFault::last_offset, task.given[task.bags],
                   task.id_count);
  }
  __syncthreads();
  long long reached = 0;
  for (int64_t first = 0; first <= task.bags; first += block_threads) {
    const int64_t bag = first + thread_in_block();
    const int64_t given = bag < task.bags ? task.given[bag] : task.id_count;
    const long long within = larger(0, given < task.id_count ? given : task.id_count);
    const auto scan = scan_block(within, larger);
    const int64_t start = larger(larger(reached, scan.before), within);
    reached = larger(reached, scan.total);
    if (bag <= task.bags) task.checked[bag] = start;
    if (bag >= task.bags) continue;
    const int64_t seen = bag == 0 ? given : start;
    const int64_t end = bag + 1 < task.bags ? task.given[bag + 1] : task.id_count;
    if (is_bag(seen, end, task.id_count)) continue;
    report_in_mode(task.faults, task.mode, IndexFault::offset_order, task.id_count, bag, seen, end);
  }
}

OPSMITH_DEVICE void copy_and_check(const CheckOffsets& task) {
  for_each_by_thread(task.bags + 1, [&](int64_t bag) {
    const int64_t start = task.given[bag];
    task.checked[bag] = start;
    const bool valid = bag < task.bags ? is_bag(start, task.given[bag + 1], task.id_count)
                                       : start == task.id_count;
    if (!valid) atomicOr(&task.progress->broken, 1U);
  });
  if (!is_last_block(&task.progress->arrivals)) return;
  if (*static_cast<volatile uint32_t*>(&task.progress->broken) != 0) repair_offsets(task);
}

/// The last bag ends with the ids, whatever the last offset says.
OPSMITH_DEVICE int64_t offset_at(const Batch& batch, int64_t bag) {
  return bag < batch.bag_count ? batch.offsets[bag] : batch.id_count;
}

OPSMITH_DEVICE int64_t clamped_offset(const Batch& batch, int64_t bag) {
  const int64_t offset = offset_at(batch, bag);
  return offset < 0 ? 0 : offset < batch.id_count ? offset : batch.id_count;
}

/// A bag whose offsets no earlier kernel has checked.
struct GivenBag {
  OPSMITH_DEVICE GivenBag(const Batch& of, int64_t bag) : batch(of), number(bag) {
    batch.offsets.visit([&](const auto* offsets) {
      start = offsets[number];
      next_offset = offsets[number + 1];
    });
  }

  OPSMITH_DEVICE int64_t end() const {
    return number + 1 < batch.bag_count ? next_offset : batch.id_count;
  }
  OPSMITH_DEVICE bool valid() const { return is_bag(start, end(), batch.id_count); }

  OPSMITH_DEVICE void check() const {
    if (next_offset != end())
      report(batch.faults, Severity::fatal, IndexFault::last_offset, next_offset, end());
    // A start outside the ids is the fault of the bag before.
    if (valid() || (number > 0 && !below(start, batch.id_count + 1))) return;
    report(batch.faults, Severity::fatal, IndexFault::offset_order, batch.id_count, number, start,
           end());
  }

  const Batch& batch;
  int64_t number;
  int64_t start;
  int64_t next_offset;
};

/// Offsets that go up and down could give every second bag all the ids, and keep the device busy
/// for minutes. No two runs of bags share an id if this is false for both, in all of a block's
/// threads. Between any two runs lies the next multiple of some power of two from each, and thread
/// t compares the run with the offsets at those multiples of 2^t.
OPSMITH_DEVICE bool may_overlap_other_bags(const Batch& batch, int64_t first, int64_t end) {
  const int shift = thread_in_block();
  if (shift > 62 || batch.bag_count >> shift == 0) return false;
  const int64_t low_bits = (int64_t{1} << shift) - 1;
  return offset_at(batch, first & ~low_bits) > offset_at(batch, first) ||
         offset_at(batch, (end + low_bits) & ~low_bits) < offset_at(batch, end);
}

/// Id `i` must be in some bag.
OPSMITH_DEVICE const BagSegment& segment_of(const SegmentedBatch& batch, int64_t i) {
  return batch.segments[first_position(0, batch.segment_count - 1, [&](int64_t number) {
    const BagSegment& segment = batch.segments[number];
    return batch.offsets[segment.first_bag + segment.bags] > i;
  })];
}

/// Counted within the segment.
OPSMITH_DEVICE int64_t bag_of(const Batch& batch, const BagSegment& segment, int64_t i) {
  return first_position(0, segment.bags - 1, [&](int64_t bag) {
    return batch.offsets[segment.first_bag + bag + 1] > i;
  });
}

OPSMITH_DEVICE float scale_of_mean(int64_t length) {
  return length > 0 ? 1.0F / static_cast<float>(length) : 1.0F;
}

OPSMITH_DEVICE float scale_of_bag(const Batch& batch, const BagSegment& segment, int64_t bag) {
  if (batch.pooling != Pooling::mean) return 1;
  bag += segment.first_bag;
  return scale_of_mean(batch.offsets[bag + 1] - batch.offsets[bag]);
}

OPSMITH_DEVICE bool is_bad_id(const Batch& batch, const BagSegment& segment, int64_t id) {
  return !below(id, segment.id_limit) && !(id == no_row && batch.allows_no_row);
}

/// What to read for `id`, or `no_row`.
OPSMITH_DEVICE int64_t repaired_id(const Batch& batch, const BagSegment& segment, int64_t id) {
  if (batch.mode != BoundsCheck::fatal) return row_of(id, segment.id_limit);
  return below(id, segment.id_limit) ? id : no_row;
}

OPSMITH_DEVICE void check_id(const Batch& batch, const BagSegment& segment, int64_t i) {
  if (!is_bad_id(batch, segment, batch.ids[i])) return;
  report_in_mode(batch.faults, batch.mode, IndexFault::id, batch.ids[i], i, segment.feature,
                 segment.first_sample + bag_of(batch, segment, i), segment.id_limit, segment.table);
}

}  // namespace opsmith::gpu
