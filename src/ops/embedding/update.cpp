#include <algorithm>
#include <vector>

#include "base/prefetch.h"
#include "base/scratch.h"
#include "base/search.h"
#include "base/tasks.h"
#include "ops/embedding/occurrences.h"
#include "opsmith/embedding.h"

namespace opsmith {
namespace embedding {
namespace {

/// Sorted occurrences [begin, end) of a table, covering whole rows.
struct Slice {
  int64_t table;
  int64_t begin;
  int64_t end;
};

int64_t occurrence_cost(const EmbeddingTable& table) {
  return 3 * table.weights.size(1) * static_cast<int64_t>(sizeof(float)) + cache_line;
}

// Split by row, not by bag. Two bags can name the same row, and atomic adds would make the
// rounding of its gradient depend on which thread arrived first.
std::vector<Slice> cut_between_rows(Tables tables, std::span<const TableOccurrences> occurrences,
                                    int workers) {
  int64_t cost = 0;
  for (size_t t = 0; t < tables.size(); ++t) {
    cost += occurrences[t].keys.count * occurrence_cost(tables[t]);
  }
  std::vector<Slice> slices;
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    const TableOccurrences& table = occurrences[t];
    const int64_t count = table.keys.count;
    const auto row = [&](int64_t i) { return table.keys.entries[i] >> table.source_bits; };
    const int64_t parts =
        divide_up(count * occurrence_cost(tables[t]), task_cost_for(cost, workers));
    for (int64_t part = 1, begin = 0; begin < count; ++part) {
      const int64_t goal = part_start(count, parts, part);
      if (goal <= begin) continue;
      const int64_t end =
          first_position(goal, count, [&](int64_t i) { return row(i) != row(goal - 1); });
      slices.push_back({t, begin, end});
      begin = end;
    }
  }
  return slices;
}

// Branch-free, because under skewed ids the end of a run cannot be predicted.
int64_t find_run_ends(const Occurrences occurrences, uint64_t* ends) {
  int64_t runs = 0;
  for (int64_t i = 1; i < occurrences.count; ++i) {
    ends[runs] = i;
    runs += static_cast<int64_t>(occurrences.row(i) != occurrences.row(i - 1));
  }
  ends[runs] = occurrences.count;
  return runs + 1;
}

std::vector<CheckedGradient> check_gradients(const Check& check, const Context& context,
                                             std::span<const BatchGradient> gradients,
                                             Tables tables, const EmbeddingOptions& options) {
  std::vector<CheckedGradient> checked;
  checked.reserve(gradients.size());
  for (const BatchGradient& given : gradients) {
    CheckedBatch batch(check, context, shapes_of(tables), given.batch, for_backward(options));
    Contiguous gradient = checked_gradient(check, context, batch, given.gradient);
    check.dtype("every gradient", gradient, gradients.front().gradient.dtype());
    checked.push_back({std::move(batch), std::move(gradient)});
  }
  return checked;
}

void update(const Check& check, const Context& context, std::span<const BatchGradient> gradients,
            Tables tables, const EmbeddingOptimizer& optimizer, const EmbeddingOptions& options) {
  check_weights(check, tables, options);
  check_trainable(check, tables, optimizer, options);
  const auto checked = check_gradients(check, context, gradients, tables, options);

  int64_t ids = 0;
  int64_t lookup_cost = 0;
  for (const CheckedGradient& gradient : checked) {
    ids += gradient.batch.id_count();
    lookup_cost += gradient.batch.cost();
  }
  if (ids == 0) return;
  const int workers = workers_for(context, 2 * lookup_cost);
  Scratch scratch(RowScratches::bytes(tables, workers) + ids * bytes_per_occurrence);
  const RowScratches row_scratches(tables, workers, scratch);
  const auto occurrences = sort_occurrences(check, context, tables, checked, scratch);

  const auto slices = cut_between_rows(tables, occurrences, workers);
  const auto update_rows = embedding_kernels(context.isa()).update;
  run_tasks(context, workers, std::ssize(slices), [&](int64_t task, int worker) {
    const Slice& slice = slices[task];
    const EmbeddingTable& table = tables[slice.table];
    const TableOccurrences& sorted = occurrences[slice.table];
    const Occurrences own{.keys = sorted.keys.entries + slice.begin,
                          .count = slice.end - slice.begin,
                          .sources = sorted.sources,
                          .source_bits = sorted.source_bits,
                          .dtype = checked.front().gradient.dtype(),
                          .max_gradient = static_cast<float>(optimizer.max_gradient)};
    uint64_t* run_ends = sorted.keys.spare + slice.begin;
    update_rows({.table = trained_rows(table),
                 .occurrences = own,
                 .run_ends = run_ends,
                 .runs = find_run_ends(own, run_ends),
                 .optimizer = &optimizer,
                 .global_decay = options.global_decay ? &*options.global_decay : nullptr,
                 .rounding_key = table_key(optimizer.seed, slice.table, optimizer.step),
                 .scratch = row_scratches[worker]});
  });
}

}  // namespace
}  // namespace embedding

void embedding_update(const Context& context, std::span<const BatchGradient> gradients,
                      std::span<const EmbeddingTable> tables, const EmbeddingOptimizer& optimizer,
                      const EmbeddingOptions& options) {
  embedding::update(Check("embedding_update"), context, gradients, tables, optimizer, options);
}

void embedding_dense_gradient(const Context& context, const BatchGradient& gradient,
                              std::span<const EmbeddingTable> table_gradients,
                              const EmbeddingOptions& options) {
  embedding::update(Check("embedding_dense_gradient"), context, {&gradient, 1}, table_gradients,
                    embedding::gradient_adder, options);
}

}  // namespace opsmith
