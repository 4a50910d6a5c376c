#include "ops/embedding/occurrences.h"

#include <algorithm>
#include <bit>
#include <limits>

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

std::vector<ListTask> cut_for(int workers, std::span<const ListTask> segments) {
  int64_t cost = 0;
  for (const ListTask& segment : segments) cost += segment.from->batch.cost(segment.piece);
  std::vector<ListTask> tasks;
  for (auto [from, whole, slot] : segments) {
    const int64_t own = from->batch.cost(whole),
                  parts = divide_up(own, task_cost_for(cost, workers));
    for (int64_t part = 1, first = whole.first; part <= parts; ++part) {
      const Piece piece{whole.segment, first,
                        from->batch.bag_at_cost(whole, part_start(own, parts, part))};
      tasks.push_back({from, piece, slot});
      slot += from->batch.id_count(piece);
      first = piece.last;
    }
  }
  return tasks;
}

/// `segments` has a task for each segment that reads the table.
void list_table(const Context& context, std::span<const ListTask> segments, int64_t rows,
                const TableOccurrences& table) {
  const int workers = workers_for(context, table.keys.count * 2 * bytes_per_occurrence);
  std::vector<ListTask> parts;
  if (workers > 1) parts = cut_for(workers, segments);
  const std::span<const ListTask> tasks = workers > 1 ? parts : segments;
  run_tasks(context, workers, std::ssize(tasks),
            [&](int64_t task, int) { list_occurrences(tasks[task], rows, table); });
}

void sort_table(const Context& context, int64_t rows, TableOccurrences& table) {
  const auto row = [bits = table.source_bits](uint64_t key) { return key >> bits; };
  radix_sort(context, sort_workers_for(context, table.keys.count), table.keys, table.row_bits, row);
  table.keys.count = first_position(0, table.keys.count, [&](int64_t i) {
    return row(table.keys.entries[i]) == static_cast<uint64_t>(rows);
  });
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
  std::vector<int64_t> costs;
  costs.reserve(tables.size());
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    allocate(check, {tables, t}, tables[t].weights.size(0), scratch, occurrences[t]);
    costs.push_back(occurrences[t].keys.count * bytes_per_occurrence);
  }
  // One job lists and sorts a table, so the keys of a small one never leave that core's cache.
  for_each_job(context, costs, [&](const Context& threads, int64_t t) {
    const int64_t rows = tables[t].weights.size(0);
    list_table(threads, std::ranges::equal_range(segments, t, {}, table_of), rows, occurrences[t]);
    sort_table(threads, rows, occurrences[t]);
  });
  return occurrences;
}

}  // namespace opsmith::ops::embedding
