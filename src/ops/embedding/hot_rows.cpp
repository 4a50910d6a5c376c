#include "ops/embedding/hot_rows.h"

#include <algorithm>
#include <cmath>

#include "base/prefetch.h"
#include "base/search.h"
#include "runtime/tasks.h"

namespace opsmith::ops::embedding {
namespace {

void append_hot_rows(int64_t table, const TableOccurrences& sorted, std::vector<Slice>& hot) {
  const auto row = [&](int64_t i) { return sorted.keys.entries[i] >> sorted.source_bits; };
  // A hot row covers two consecutive multiples of a chunk's length.
  for (int64_t i = 0; i + chunk_occurrences < sorted.keys.count; i += chunk_occurrences) {
    if (row(i) != row(i + chunk_occurrences)) continue;
    const int64_t begin = first_position(std::max<int64_t>(i - chunk_occurrences, 0), i,
                                         [&](int64_t j) { return row(j) == row(i); });
    const int64_t end =
        first_position(i, sorted.keys.count, [&](int64_t j) { return row(j) != row(i); });
    if (end - begin > 2 * chunk_occurrences) hot.push_back({table, begin, end});
    i = (end - 1) / chunk_occurrences * chunk_occurrences;
  }
}

}  // namespace

std::vector<Slice> find_hot_rows(const Context& context, std::span<const TableOccurrences> sorted) {
  int64_t probes = 0;
  for (const TableOccurrences& table : sorted) probes += table.keys.count / chunk_occurrences;
  if (probes == 0) return {};
  // Each probe misses the cache, which takes as long as reading a few kilobytes in order.
  std::vector<std::vector<Slice>> by_table(sorted.size());
  run_tasks(context, workers_for(context, probes * 2048), std::ssize(sorted),
            [&](int64_t t, int) { append_hot_rows(t, sorted[t], by_table[t]); });
  std::vector<Slice> hot;
  for (const auto& rows : by_table) hot.insert(hot.end(), rows.begin(), rows.end());
  return hot;
}

ChunkSums::ChunkSums(Tables tables, std::span<const TableOccurrences> sorted,
                     std::span<const Slice> hot) {
  if (hot.empty()) return;
  const auto sum_bytes = [&](const Slice& slice) {
    return round_up(4 * tables[slice.table].weights.size(1), cache_line);
  };
  int64_t bytes = 0, count = 0;
  for (const Slice& row : hot) {
    count += divide_up(row.end - row.begin, chunk_occurrences);
    bytes += divide_up(row.end - row.begin, chunk_occurrences) * sum_bytes(row);
  }
  sums_ = Buffer(bytes);
  // The rows point into these two, which therefore must not move.
  keys_.reserve(count);
  sources_.reserve(count);
  const std::byte* next = sums_.data();
  for (const Slice& row : hot) {
    const int bits = sorted[row.table].source_bits;
    const uint64_t first_key = sorted[row.table].keys.entries[row.begin] >> bits << bits;
    Occurrences& own = rows_.emplace_back(Occurrences{keys_.data() + keys_.size(), 0,
                                                      sources_.data() + sources_.size(), bits,
                                                      DType::float32, INFINITY});
    for (int64_t begin = row.begin; begin < row.end;
         begin += chunk_occurrences, next += sum_bytes(row)) {
      chunks_.push_back({row.table, begin, std::min(begin + chunk_occurrences, row.end)});
      keys_.push_back(first_key + own.count++);
      sources_.push_back({next, 1});
    }
  }
}

Occurrences ChunkSums::of_row(int64_t number) const { return rows_[number]; }

}  // namespace opsmith::ops::embedding
