// Block copy. Two kernels check the moves, so that the third writes nothing if one is bad.

#include "gpu/dialect.h"

#include "base/arithmetic.h"
#include "base/hash.h"
#include "base/search.h"
#include "gpu/attention/arguments.h"
#include "gpu/faults.h"
#include "gpu/packets.h"
#include "gpu/threads.h"

namespace opsmith::gpu {
namespace {

OPSMITH_DEVICE int64_t destination_of(const MovePlan& plan, int64_t move) {
  return plan.destinations[plan.cum_sum.data == nullptr ? 2 * move + 1 : move];
}

OPSMITH_DEVICE void check_listed_source(const MovePlan& plan, int64_t i) {
  const int64_t begin = i == 0 ? 0 : plan.cum_sum[i - 1];
  const int64_t end = plan.cum_sum[i];
  if (!below(plan.sources[i], plan.blocks)) {
    report(plan.faults, Severity::fatal, IndexFault::listed_source_block, i, plan.sources[i],
           plan.blocks);
  } else if (!below(begin, plan.move_count + 1)) {
    return;  // It is the fault of the entry before.
  } else if (end < begin || end > plan.move_count) {
    report(plan.faults, Severity::fatal, IndexFault::cum_sum_order, i, end, begin, plan.move_count);
  } else if (i == plan.source_count - 1 && end != plan.move_count) {
    report(plan.faults, Severity::fatal, IndexFault::last_cum_sum, plan.move_count, end);
  }
}

OPSMITH_DEVICE int64_t checked_source_of(const MovePlan& plan, int64_t move) {
  if (plan.cum_sum.data != nullptr) {
    return plan.sources[first_position(0, plan.source_count - 1,
                                       [&](int64_t i) { return plan.cum_sum[i] > move; })];
  }
  const int64_t source = plan.sources[2 * move];
  if (!below(source, plan.blocks)) {
    report(plan.faults, Severity::fatal, IndexFault::source_block, move, source, plan.blocks);
  }
  return source;
}

/// The move that has `block` as its destination, or -1. `read(slot)` gives a slot's claim.
template <class Read>
OPSMITH_DEVICE int64_t find_claim(const MovePlan& plan, int64_t block, const Read& read) {
  for (uint64_t slot = mix64(block);; ++slot) {
    const int64_t move = static_cast<int64_t>(read(plan.claims + (slot & plan.claim_mask))) - 1;
    if (move < 0 || destination_of(plan, move) == block) return move;
  }
}

template <class Unit>
OPSMITH_DEVICE void copy_in_pieces(const DenseCache& cache, const CopyDenseBlocks& copy) {
  constexpr int per_lane = piece_units / warp_lanes;
  const Group warp{5};
  const int64_t units = cache.block_bytes / static_cast<int64_t>(sizeof(Unit));
  const int64_t pieces = divide_up(units, piece_units);
  warp.for_each(0, copy.move_count * pieces, [&](int64_t piece) {
    const BlockMove move = copy.moves[piece / pieces];
    const int64_t first = piece % pieces * piece_units + warp.lane();
    const auto* from = reinterpret_cast<const Unit*>(cache.data + move.source * cache.stride);
    auto* to = reinterpret_cast<Unit*>(cache.data + move.destination * cache.stride);
    // All loads first: the compiler cannot know that the stores leave them alone.
    Unit held[per_lane] = {};
#pragma unroll
    for (int64_t i = 0; i < per_lane; ++i) {
      if (first + i * warp_lanes < units) held[i] = from[first + i * warp_lanes];
    }
#pragma unroll
    for (int64_t i = 0; i < per_lane; ++i) {
      if (first + i * warp_lanes < units) to[first + i * warp_lanes] = held[i];
    }
  });
}

}  // namespace

OPSMITH_KERNEL(claim_destinations, MovePlan) {
  const MovePlan& plan = arguments;
  for_each_by_thread(plan.source_count, [&](int64_t i) { check_listed_source(plan, i); });
  for_each_by_thread(plan.move_count, [&](int64_t move) {
    const int64_t block = destination_of(plan, move);
    plan.moves[move] = {checked_source_of(plan, move), block};
    if (!below(block, plan.blocks)) {
      return report(plan.faults, Severity::fatal, IndexFault::destination_block, move, block,
                    plan.blocks);
    }
    const int64_t rival = find_claim(plan, block, [&](unsigned long long* slot) {
      return atomicCAS(slot, 0ULL, static_cast<unsigned long long>(move) + 1);
    });
    if (rival < 0) return;
    report(plan.faults, Severity::fatal, IndexFault::repeated_destination, block,
           rival < move ? rival : move, rival < move ? move : rival);
  });
}

OPSMITH_KERNEL(check_sources, MovePlan) {
  for_each_by_thread(arguments.move_count, [&](int64_t move) {
    const int64_t block = arguments.moves[move].source;
    if (find_claim(arguments, block, [](const unsigned long long* slot) { return *slot; }) < 0)
      return;
    report(arguments.faults, Severity::fatal, IndexFault::source_is_destination, block);
  });
}

OPSMITH_KERNEL(copy_dense_blocks, CopyDenseBlocks) {
  if (has_failed(arguments.faults)) return;
  for_each_by_layer(arguments.cache_count, [&](int64_t number) {
    const DenseCache cache = arguments.caches[number];
    with_unit(cache.unit, [&]<class Unit>(Unit) { copy_in_pieces<Unit>(cache, arguments); });
  });
}

OPSMITH_KERNEL(copy_strided_blocks, CopyStridedBlocks) {
  if (has_failed(arguments.faults)) return;
  const StridedLayout& block = arguments.block;
  for_each_by_thread(arguments.move_count * block.elements, [&](int64_t i) {
    const BlockMove move = arguments.moves[i / block.elements];
    std::byte* in_first_block = arguments.data + block.offset(i % block.elements);
    copy_element(in_first_block + move.source * arguments.stride,
                 in_first_block + move.destination * arguments.stride, block.element_bytes);
  });
}

}  // namespace opsmith::gpu
