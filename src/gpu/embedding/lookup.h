#pragma once

// The lookup. In a block's tile, a group of threads takes a few bags, and each thread a few quads.
// The order of a bag's sum depends only on its length, and not on the rest of the batch.
//
// It checks the offsets and the ids itself, since another launch would take as long as a lookup of
// several megabytes.

#include "gpu/dialect.h"

#include "gpu/embedding/lookup_tile.h"
#include "gpu/embedding/row_sum.h"

namespace opsmith::gpu {

/// A group turns this many ids for each of its threads into terms at a time.
inline constexpr int staged_ids = 4;
/// How many groups share a long bag.
inline constexpr int crew_groups = block_warps;

template <Encoding encoding, bool whole>
class TileLookup {
  static constexpr int quads = quads_per_thread(encoding, whole);
  using Part = RowPart<decltype(decoder_of<encoding, whole>({})), quads>;
  using Sums = typename Part::Sums;

 public:
  struct Memory {
    LookupTile tile;
    union {
      Term terms[staged_ids * block_threads];  ///< By position, and then by group.
      Quad crew_sums[quads][block_threads];
    };
    uint16_t long_bags[most_tile_bags];
    int long_bag_count;
  };

  OPSMITH_DEVICE TileLookup(const Batch& batch, Memory& memory)
      : batch_(batch),
        memory_(memory),
        tile_(memory.tile),
        group_{tile_.segment.group_shift},
        part_{decoder_of<encoding, whole>(tile_.segment.table),
              quad_columns * (tile_.slice * quads * group_.size() + group_.lane()),
              static_cast<int>(tile_.segment.table.rows.width), quad_columns * group_.size()} {}

  /// Returns whether this thread met a bad id.
  OPSMITH_DEVICE bool run(bool has_long_bags) {
    const auto start_of_share = [&](int group) {
      const int bag = group << tile_.segment.share_shift;
      return bag < tile_.bags ? bag : tile_.bags;
    };
#pragma unroll 1
    for (int bag = start_of_share(group_.number()); bag < start_of_share(group_.number() + 1);) {
      if (tile_.is_long(bag)) {
        ++bag;
      } else {
        sum_bags(bag, has_long_bags ? bag + 1 : start_of_share(group_.number() + 1));
      }
    }
    if (has_long_bags) sum_long_bags();
    return faulty_;
  }

 private:
  OPSMITH_DEVICE Term& staged_term(int position) const {
    return memory_.terms[(position << (block_shift - group_.shift)) + group_.number()];
  }

  /// The group's threads share the work of reading, checking and remapping `count` ids.
  OPSMITH_DEVICE void stage_terms(int first, int count) {
    const auto position_of = [&](int k) { return group_.lane() + (k << group_.shift); };
    // Each thread's loads all start at once, so one past the end reads the first id again.
    const auto load_each = [&](const auto* from, auto& to) {
#pragma unroll
      for (int k = 0; k < staged_ids; ++k)
        to[k] = from[first + (position_of(k) < count ? position_of(k) : 0)];
    };
    int64_t ids[staged_ids];
    float weights[staged_ids] = {1, 1, 1, 1};
    if (batch_.sample_weights != nullptr) load_each(batch_.sample_weights, weights);
    batch_.ids.visit([&](const auto* given) { load_each(given, ids); });
#pragma unroll
    for (int k = 0; k < staged_ids; ++k) {
      if (position_of(k) >= count) break;
      const int64_t row = tile_.row_for(batch_, ids[k]);
      const Rows& rows = tile_.segment.table.rows;
      faulty_ |= is_bad_id(batch_, tile_.segment.bags, ids[k]) || tile_.is_bad_row(row);
      staged_term(position_of(k)) = {below(row, rows.count) ? rows.at(row) : nullptr, weights[k]};
    }
  }

  /// Calls `before(i)` before it adds id i.
  template <class Before>
  OPSMITH_DEVICE void add_ids(int first, int end, Sums& sums, const Before& before) {
#pragma unroll 1
    while (first < end) {
      const int window = staged_ids << group_.shift;
      const int count = end - first < window ? end - first : window;
      stage_terms(first, count);
      sync_lanes(group_.lanes());
      add_rows(
          part_, 0, count, [](int) { return 0; }, [&](int64_t, int i) { return staged_term(i); },
          sums, [&](int i) { before(first + i); });
      sync_lanes(group_.lanes());
      first += count;
    }
  }

  OPSMITH_DEVICE void store(int bag, Sums sums) const {
    if (batch_.pooling == Pooling::mean) {
#pragma unroll
      for (int c = 0; c < quads * quad_columns; ++c)
        sums[c / quad_columns][c % quad_columns] *= tile_.scales[bag];
    }
    std::byte* row = in_global_memory(tile_.output) + bag * tile_.segment.bags.output_stride;
    with_float_type(batch_.output_dtype, [&]<class T>(T) {
#pragma unroll
      for (int q = 0; q < quads; ++q) {
        const int column = part_.column_of(q);
        if (column >= part_.width) continue;
        store_packet<whole>(row + bytes_before<T>(column), narrow<T>(sums[q]),
                            part_.width - column);
      }
    });
  }

  /// Advances `bag` to `end_bag`. Their ids are read as one list, so that short bags too have
  /// several rows on their way.
  OPSMITH_DEVICE void sum_bags(int& bag, int end_bag) {
    Sums sums{};
    const auto store_bags_that_end_at = [&](int position) {
#pragma unroll 1
      for (; bag < end_bag && tile_.starts[bag + 1] == position; ++bag) {
        store(bag, sums);
        sums = {};
      }
    };
    add_ids(tile_.starts[bag], tile_.starts[end_bag], sums, store_bags_that_end_at);
    store_bags_that_end_at(tile_.starts[end_bag]);
  }

  OPSMITH_DEVICE void sum_long_bags() {
    if (thread_in_block() == 0) memory_.long_bag_count = 0;
    __syncthreads();
#pragma unroll 1
    for (int bag = thread_in_block(); bag < tile_.bags; bag += block_threads) {
      if (tile_.is_long(bag)) memory_.long_bags[atomicAdd(&memory_.long_bag_count, 1)] = bag;
    }
    __syncthreads();
    const int member = group_.number() % crew_groups;
#pragma unroll 1
    for (int round = 0; round < memory_.long_bag_count;
         round += (block_threads >> group_.shift) / crew_groups) {
      const int turn = round + group_.number() / crew_groups;
      const int bag = turn < memory_.long_bag_count ? memory_.long_bags[turn] : -1;
      const auto start_for = [&](int part) {
        return tile_.starts[bag] +
               static_cast<int>(int64_t{tile_.length_of(bag)} * part / crew_groups);
      };
      Sums sums{};
      if (bag >= 0) add_ids(start_for(member), start_for(member + 1), sums, [](int) {});
      __syncthreads();
#pragma unroll
      for (int q = 0; q < quads; ++q) memory_.crew_sums[q][thread_in_block()] = sums[q];
      __syncthreads();
      if (bag >= 0 && member == 0) store(bag, with_rest_of_crew(sums));
      __syncthreads();
    }
  }

  OPSMITH_DEVICE Sums with_rest_of_crew(Sums sums) const {
#pragma unroll 1
    for (int member = 1; member < crew_groups; ++member) {
#pragma unroll
      for (int q = 0; q < quads; ++q) {
        const Quad other = memory_.crew_sums[q][thread_in_block() + member * group_.size()];
#pragma unroll
        for (int c = 0; c < quad_columns; ++c) sums[q][c] += other[c];
      }
    }
    return sums;
  }

  const Batch& batch_;
  Memory& memory_;
  const LookupTile& tile_;
  Group group_;
  Part part_;
  bool faulty_ = false;
};

template <Encoding encoding, bool whole>
OPSMITH_DEVICE void look_up(const Lookup& task) {
  using Sum = TileLookup<encoding, whole>;
  auto& memory = block_memory<typename Sum::Memory>();
  for_each_by_layer(task.segment_count, [&](int64_t number) {
    for_each_tile(task.batch, task.segments[number], memory.tile,
                  [&](bool has_long_bags) { return Sum(task.batch, memory).run(has_long_bags); });
  });
}

}  // namespace opsmith::gpu
