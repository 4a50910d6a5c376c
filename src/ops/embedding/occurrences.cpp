#include "ops/embedding/occurrences.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "base/search.h"
#include "base/tasks.h"

namespace opsmith::embedding {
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
  int64_t total = 0;
  int64_t lookup_cost = 0;
  for (const CheckedGradient& gradient : gradients) {
    total += gradient.batch.id_count();
    lookup_cost += gradient.batch.cost();
  }
  const int workers = workers_for(context, total * 2 * bytes_per_occurrence);

  std::vector<TableOccurrences> occurrences(tables.size());
  std::vector<ListTask> tasks;
  std::vector<Piece> pieces;
  for (const CheckedGradient& gradient : gradients) {
    for (const Segment& segment : gradient.batch.layout().segments) {
      pieces.clear();
      gradient.batch.cut(gradient.batch.whole(segment), task_cost_for(lookup_cost, workers),
                         pieces);
      int64_t& count = occurrences[segment.table].keys.count;
      for (const Piece& piece : pieces) {
        tasks.push_back({&gradient, piece, count});
        count += gradient.batch.id_count(piece);
      }
    }
  }
  std::vector<int64_t> costs;
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    allocate(check, {tables, t}, tables[t].weights.size(0), scratch, occurrences[t]);
    costs.push_back(occurrences[t].keys.count * bytes_per_occurrence);
  }
  run_tasks(context, workers, std::ssize(tasks), [&](int64_t task, int) {
    const int64_t t = tasks[task].piece.segment->table;
    list_occurrences(tasks[task], tables[t].weights.size(0), occurrences[t]);
  });
  for_each_job(context, costs, [&](const Context& threads, int64_t t) {
    sort_table(threads, tables[t].weights.size(0), occurrences[t]);
  });
  return occurrences;
}

}  // namespace opsmith::embedding
