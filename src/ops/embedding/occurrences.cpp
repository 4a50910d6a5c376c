#include "ops/embedding/occurrences.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "base/search.h"
#include "runtime/tasks.h"

namespace opsmith::ops::embedding {
namespace {

struct ListTask {
  const CheckedGradient* from;
  Piece piece;
  int64_t first_slot;  ///< Among its table's occurrences.
};

void list_occurrences(const ListTask& task, int64_t rows, const TableOccurrences& table) {
  const Bags bags = task.from->batch.bags(task.piece);
  const Rows gradient = task.from->batch.output_rows(task.piece, task.from->gradient);
  uint64_t* keys = table.keys.entries;
  GradientSource* sources = table.sources;
  const int source_bits = table.source_bits;
  int64_t slot = task.first_slot;
  int64_t begin = bags.start(bags.first);
  for (int64_t bag = bags.first; bag < bags.last; ++bag) {
    const int64_t end = bags.start(bag + 1);
    if (begin == end) continue;
    const GradientSource shared{gradient.at(bag - bags.first), bags.bag_scale(end - begin)};
    // Unweighted ids share their bag's source, which keeps the sources in cache.
    int64_t source = slot;
    sources[source] = shared;
    for (int64_t i = begin; i < end; ++i, ++slot) {
      if (bags.scales != nullptr) {
        source = slot;
        sources[source] = {shared.gradient, shared.scale * bags.scales[i]};
      }
      // A skipped id is filed past the last row, where it is cut off after sorting.
      const int64_t row = row_of(bags.ids[i], rows);
      keys[slot] = static_cast<uint64_t>(row == no_row ? rows : row) << source_bits | source;
    }
    begin = end;
  }
}

/// Appends tasks of about equal cost that cover a segment's.
void cut(const ListTask& segment, int64_t parts, std::vector<ListTask>& tasks) {
  const CheckedBatch& batch = segment.from->batch;
  const int64_t cost = batch.cost(segment.piece);
  for (int64_t part = 1, first = segment.piece.first, slot = segment.first_slot; part <= parts;
       ++part) {
    const Piece piece{segment.piece.segment, first,
                      batch.bag_at_cost(segment.piece, part_start(cost, parts, part))};
    tasks.push_back({segment.from, piece, slot});
    slot += batch.id_count(piece);
    first = piece.last;
  }
}

struct RowOfKey {
  uint64_t operator()(uint64_t key) const { return key >> source_bits; }
  int source_bits;
};

/// How many slices the workers should share a table's sort in, or 1 if it is one task.
int64_t slices_for(const Context& context, int64_t count, int64_t total, int workers) {
  // A few slices for each worker even out tables whose shares are not whole numbers of workers.
  return count * workers <= total ? 1
                                  : std::min<int64_t>({divide_up(4 * count * workers, total),
                                                       workers, sort_workers_for(context, count)});
}

void allocate(const Check& check, const TableLabel& label, int64_t rows, Scratch& scratch,
              TableOccurrences& table) {
  const int64_t count = table.keys.count;
  table.source_bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(count)));
  table.row_bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(rows)));
  check.that(
      count <= std::numeric_limits<uint32_t>::max() && table.source_bits + table.row_bits <= 64,
      "{} ids in one step are too many for the {} rows of {}", count, rows, label);
  table.keys.entries = scratch.take<uint64_t>(count);
  table.keys.spare = scratch.take<uint64_t>(count);
  table.sources = scratch.take<GradientSource>(count);
}

}  // namespace

std::vector<TableOccurrences> sort_occurrences(const Check& check, const Context& context,
                                               Tables tables,
                                               std::span<const CheckedGradient> gradients,
                                               Scratch& scratch) {
  std::vector<TableOccurrences> occurrences(tables.size());
  std::vector<ListTask> segments;
  for (const CheckedGradient& gradient : gradients) {
    for (const Segment& segment : gradient.batch.layout().segments) {
      int64_t& count = occurrences[segment.table].keys.count;
      segments.push_back({&gradient, gradient.batch.whole(segment), count});
      count += gradient.batch.id_count(segments.back().piece);
    }
  }
  const auto table_of = [](const ListTask& task) { return task.piece.segment->table; };
  std::ranges::sort(segments, {}, table_of);
  int64_t total = 0;
  for (const TableOccurrences& table : occurrences) total += table.keys.count;
  const int workers = workers_for(context, total * 2 * bytes_per_occurrence);

  // One task lists and sorts a small table, so its keys never leave that core's cache. Larger ones
  // are listed in parts, and then sorted together.
  std::vector<int64_t> small_tables;
  std::vector<ListTask> parts;
  SharedSorts<uint64_t, RowOfKey> sorts;
  const auto segments_of = [&](int64_t t) {
    return std::ranges::equal_range(segments, t, {}, table_of);
  };
  for (int64_t t = 0; t < std::ssize(tables); ++t)
    allocate(check, {tables, t}, tables[t].weights.size(0), scratch, occurrences[t]);
  const std::vector<TableOccurrences> unsorted = occurrences;
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    TableOccurrences& table = occurrences[t];
    const int64_t slices = slices_for(context, table.keys.count, total, workers);
    if (slices == 1) {
      small_tables.push_back(t);
      continue;
    }
    for (const ListTask& segment : segments_of(t))
      cut(segment,
          divide_up(slices * segment.from->batch.id_count(segment.piece), table.keys.count), parts);
    sorts.add(table.keys, table.row_bits, {table.source_bits}, slices);
  }
  sorts.allocate();

  const auto list = [&](const ListTask& task) {
    list_occurrences(task, tables[table_of(task)].weights.size(0), unsorted[table_of(task)]);
  };
  run_team(context, workers, [&](Member& member) {
    member.run_phase(workers, std::ssize(parts) + std::ssize(small_tables),
                     [&](int64_t task, int, bool) {
                       if (task < std::ssize(parts)) return list(parts[task]);
                       const int64_t t = small_tables[task - std::ssize(parts)];
                       std::ranges::for_each(segments_of(t), list);
                       radix_sort(occurrences[t].keys, occurrences[t].row_bits,
                                  RowOfKey{occurrences[t].source_bits});
                     });
    sorts.run(member, workers);
  });

  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    SortBuffers<uint64_t>& keys = occurrences[t].keys;
    const auto is_skipped = [&](int64_t i) {
      return std::cmp_equal(keys.entries[i] >> occurrences[t].source_bits,
                            tables[t].weights.size(0));
    };
    if (keys.count > 0 && is_skipped(keys.count - 1))
      keys.count = first_position(0, keys.count, is_skipped);
  }
  return occurrences;
}

}  // namespace opsmith::ops::embedding
