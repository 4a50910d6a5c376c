#include <algorithm>
#include <vector>

#include "base/prefetch.h"
#include "base/search.h"
#include "ops/embedding/hot_rows.h"
#include "opsmith/embedding.h"
#include "runtime/scratch.h"
#include "runtime/tasks.h"
#include "runtime/team.h"

namespace opsmith {
namespace ops::embedding {
namespace {

int64_t occurrence_cost(const EmbeddingTable& table) {
  return 3 * table.weights.size(1) * static_cast<int64_t>(sizeof(float)) + cache_line;
}

/// One of the equal parts of a stretch of occurrences that has no hot row.
struct ColdPart {
  Slice whole;
  int64_t number;
  int64_t parts;

  // Split by row, not by bag. Two bags can name the same row, and atomic adds would make the
  // rounding of its gradient depend on which thread arrived first.
  Slice between_rows(const TableOccurrences& table) const {
    const auto row = [&](int64_t i) { return table.keys.entries[i] >> table.source_bits; };
    const auto start = [&](int64_t part) {
      const int64_t goal = whole.begin + part_start(whole.end - whole.begin, parts, part);
      if (goal == whole.begin || goal == whole.end || row(goal) != row(goal - 1)) return goal;
      // No row here is hot, so the end of this one is near.
      return first_position(goal, std::min(goal + 2 * chunk_occurrences, whole.end),
                            [&](int64_t i) { return row(i) != row(goal); });
    };
    return {whole.table, start(number), start(number + 1)};
  }
};

std::vector<ColdPart> cut_around(Tables tables, std::span<const TableOccurrences> occurrences,
                                 std::span<const Slice> hot, int workers) {
  int64_t cost = 0;
  for (size_t t = 0; t < tables.size(); ++t) {
    cost += occurrences[t].keys.count * occurrence_cost(tables[t]);
  }
  std::vector<ColdPart> slices;
  const auto cut = [&](const Slice& cold) {
    const int64_t parts = divide_up((cold.end - cold.begin) * occurrence_cost(tables[cold.table]),
                                    task_cost_for(cost, workers));
    for (int64_t part = 0; part < parts; ++part) slices.push_back({cold, part, parts});
  };
  auto next_hot = hot.begin();
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    int64_t begin = 0;
    for (; next_hot != hot.end() && next_hot->table == t; begin = next_hot++->end)
      cut({t, begin, next_hot->begin});
    cut({t, begin, occurrences[t].keys.count});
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
    batch.leave_out_padding();
    Contiguous gradient = checked_gradient(check, context, batch, given.gradient);
    check.dtype("every gradient", gradient, gradients.front().gradient.dtype());
    checked.push_back({std::move(batch), std::move(gradient)});
  }
  return checked;
}

/// The gradients of one step, checked and sorted by row.
class SortedGradients {
 public:
  SortedGradients(const Check& check, const Context& context,
                  std::span<const BatchGradient> gradients, Tables tables,
                  const EmbeddingOptions& options)
      : checked_(check_gradients(check, context, gradients, tables, options)),
        workers_(workers_for(context, 2 * total([](const auto& batch) { return batch.cost(); }))),
        scratch_(RowScratches::bytes(tables, workers_) +
                 total([](const auto& batch) { return batch.id_count(); }) * bytes_per_occurrence),
        row_scratches_(tables, workers_, scratch_),
        occurrences_(sort_occurrences(check, context, tables, checked_, scratch_)) {}

  TableOccurrences& of_table(int64_t table) { return occurrences_[table]; }

  /// Sums each row's gradient, and updates that row of `tables` with it.
  void apply(const Context& context, Tables tables, const OptimizerStep& step) const {
    const std::vector<Slice> hot = find_hot_rows(context, occurrences_);
    const ChunkSums chunks(tables, occurrences_, hot);
    const auto slices = cut_around(tables, occurrences_, hot, workers_);
    const EmbeddingKernels& kernels = embedding_kernels(context.isa());
    const auto occurrences_of = [&](const Slice& slice) {
      const TableOccurrences& sorted = occurrences_[slice.table];
      return Occurrences{.keys = sorted.keys.entries + slice.begin,
                         .count = slice.end - slice.begin,
                         .sources = sorted.sources,
                         .source_bits = sorted.source_bits,
                         .dtype = checked_.front().gradient.dtype(),
                         .max_gradient = static_cast<float>(step.settings.max_gradient)};
    };
    const auto update_rows = [&](const Slice& slice, const Occurrences& own, int worker) {
      uint64_t* run_ends = occurrences_[slice.table].keys.spare + slice.begin;
      kernels.update(
          {.table = trained_rows(tables[slice.table]),
           .occurrences = own,
           .run_ends = run_ends,
           .runs = find_run_ends(own, run_ends),
           .step = &step,
           .rounding_key = table_key(step.settings.seed, slice.table, step.settings.step),
           .scratch = row_scratches_[worker]});
    };
    run_team(context, workers_, [&](Member& member) {
      member.run_phase(workers_, chunks.count(), [&](int64_t task, int, bool) {
        const Slice& chunk = chunks.chunk(task);
        kernels.sum_gradients(occurrences_of(chunk), tables[chunk.table].weights.size(1),
                              chunks.sum(task));
      });
      member.run_phase(
          workers_, std::ssize(slices) + std::ssize(hot), [&](int64_t task, int worker, bool) {
            const int64_t number = task - std::ssize(slices);
            if (number >= 0) return update_rows(hot[number], chunks.of_row(number), worker);
            const Slice own = slices[task].between_rows(occurrences_[slices[task].whole.table]);
            if (own.begin < own.end) update_rows(own, occurrences_of(own), worker);
          });
    });
  }

 private:
  int64_t total(FunctionRef<int64_t(const CheckedBatch&)> measure) const {
    int64_t sum = 0;
    for (const CheckedGradient& gradient : checked_) sum += measure(gradient.batch);
    return sum;
  }

  std::vector<CheckedGradient> checked_;
  int workers_;
  Scratch scratch_;
  RowScratches row_scratches_;
  std::vector<TableOccurrences> occurrences_;
};

void update(const Check& check, const Context& context, std::span<const BatchGradient> gradients,
            Tables tables, const EmbeddingOptimizer& optimizer, const EmbeddingOptions& options) {
  check_weights(check, tables, options);
  check_trainable(check, tables, optimizer, options);
  SortedGradients(check, context, gradients, tables, options)
      .apply(context, tables, step_of(optimizer, options.global_decay));
}

// Appends a table's distinct rows to `rows`, and makes each key name its row's place among them.
int64_t renumber_rows(const TableOccurrences& table, std::vector<int64_t>& rows) {
  const uint64_t source_mask = (uint64_t{1} << table.source_bits) - 1;
  uint64_t count = 0;
  for (uint64_t& key : std::span(table.keys.entries, table.keys.count)) {
    const auto row = static_cast<int64_t>(key >> table.source_bits);
    if (count == 0 || row != rows.back()) {
      rows.push_back(row);
      ++count;
    }
    key = (count - 1) << table.source_bits | (key & source_mask);
  }
  return static_cast<int64_t>(count);
}

}  // namespace
}  // namespace ops::embedding

void embedding_update(const Context& context, std::span<const BatchGradient> gradients,
                      std::span<const EmbeddingTable> tables, const EmbeddingOptimizer& optimizer,
                      const EmbeddingOptions& options) {
  ops::embedding::update(Check("embedding_update"), context, gradients, tables, optimizer, options);
}

void embedding_dense_gradient(const Context& context, const BatchGradient& gradient,
                              std::span<const EmbeddingTable> table_gradients,
                              const EmbeddingOptions& options) {
  ops::embedding::update(Check("embedding_dense_gradient"), context, {&gradient, 1},
                         table_gradients, ops::embedding::gradient_adder, options);
}

RowGradients embedding_row_gradients(const Context& context,
                                     std::span<const BatchGradient> gradients,
                                     std::span<const EmbeddingTable> tables,
                                     const EmbeddingOptions& options,
                                     const RowGradientOptions& gradient_options) {
  const Check check("embedding_row_gradients");
  ops::embedding::check_shapes(check, tables);
  ops::embedding::check_max_gradient(check, gradient_options.max_gradient);
  ops::embedding::SortedGradients sorted(check, context, gradients, tables, options);
  for (const int64_t table : gradient_options.frozen_tables) {
    check.that(below(table, std::ssize(tables)), "frozen_tables has {}, but there are {} tables",
               table, tables.size());
    sorted.of_table(table).keys.count = 0;
  }

  RowGradients result;
  int64_t elements = 0;
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    result.counts.push_back(ops::embedding::renumber_rows(sorted.of_table(t), result.rows));
    elements += result.counts[t] * tables[t].weights.size(1);
  }
  result.values = Buffer(elements * size_of(DType::float32));
  auto* next = result.values.data<float>();
  std::fill_n(next, elements, 0.0F);

  // The sums are one step of descent on tables of zeros that have only these rows.
  std::vector<EmbeddingTable> sums;
  sums.reserve(tables.size());
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    sums.push_back({View(next, {result.counts[t], tables[t].weights.size(1)})});
    next += sums.back().weights.elements();
  }
  EmbeddingOptimizer adder = ops::embedding::gradient_adder;
  adder.max_gradient = gradient_options.max_gradient;
  sorted.apply(context, sums, ops::embedding::step_of(adder, {}));
  return result;
}

}  // namespace opsmith
