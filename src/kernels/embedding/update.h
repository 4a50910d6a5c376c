#pragma once

#include <cstdint>
#include <type_traits>

#include "base/half.h"
#include "base/prefetch.h"
#include "kernels/embedding/gradient_sum.h"
#include "kernels/embedding/kernels.h"
#include "kernels/embedding/optimizers/table.h"
#include "kernels/embedding/trained_row.h"

namespace opsmith::OPSMITH_TARGET {

template <class V, class Element, class Rule>
[[gnu::noinline]] void update_rows(const UpdateTask& task) {
  constexpr StateShape squares = Rule::traits.squares.shape, momentum = Rule::traits.momentum.shape;
  constexpr bool may_be_narrow = Rule::traits.narrow_state;
  // These are copies, so that stores to the rows cannot alias them.
  const Rule rule(*task.step);
  const TrainedRows table = task.table;
  const Occurrences occurrences = task.occurrences;
  const uint64_t* run_ends = task.run_ends;
  const int64_t runs = task.runs;
  const bool counts_steps =
      Rule::traits.row_steps.shape != StateShape::none && task.step->counts_steps();

  const int64_t width = table.weights.width, row_bytes = width * sizeof(Element);
  const int64_t distance = prefetch_distance(row_bytes + state_bytes<squares>(table.squares) +
                                             state_bytes<momentum>(table.momentum));
  const bool aligned =
      width == 0 ||
      (rows_aligned(table.weights, cache_line) &&
       (squares != StateShape::per_weight || rows_aligned(table.squares, cache_line)) &&
       (momentum != StateShape::per_weight || rows_aligned(table.momentum, cache_line)));
  const auto prefetch_line = [&](int64_t row, int64_t column) OPSMITH_INLINE_LAMBDA {
    __builtin_prefetch(table.weights.at<Element>(row) + column, 0, 2);
    if (squares == StateShape::per_weight) prefetch_column(table.squares, row, column);
    if (momentum == StateShape::per_weight) prefetch_column(table.momentum, row, column);
  };
  // Returns the run's row. A row that does not start on a line can end on one more.
  const auto begin_prefetching = [&](int64_t run) OPSMITH_INLINE_LAMBDA {
    const int64_t row = occurrences.row(static_cast<int64_t>(run_ends[run]) - 1);
    if (!aligned) prefetch_line(row, width - 1);
    if (squares == StateShape::per_row) __builtin_prefetch(table.squares.at(row));
    if (momentum == StateShape::per_row) __builtin_prefetch(table.momentum.at(row));
    if (counts_steps) __builtin_prefetch(table.steps.rows.at(row));
    return row;
  };
  for (int64_t run = 0; run < distance && run < runs; ++run) {
    const int64_t row = begin_prefetching(run);
    for (int64_t column = 0; column < width; column += floats_in_line) prefetch_line(row, column);
  }

  const GradientSummer<V> summer(task.occurrences, width, distance);
  const GradientTerms<V, float, false> plain_terms{occurrences, distance};
  const bool plain = occurrences.dtype == DType::float32 && !occurrences.clipped();
  const bool stochastic =
      !std::is_same_v<Element, float> && task.step->settings.stochastic_rounding;
  const bool narrow_state = may_be_narrow && (table.momentum.dtype != DType::float32 ||
                                              table.squares.dtype != DType::float32);
  RoundingNoise<V> noise(task, narrow_state ? noisy_arrays : 1);

  int64_t begin = 0;
  for (int64_t run = 0; run < runs; ++run) {
    const int64_t later_row = begin_prefetching(run + distance < runs ? run + distance : run);
    const auto end = static_cast<int64_t>(run_ends[run]);
    const float* gradient = task.scratch.values;
    const float* later_gradient = gradient;
    // Most rows of a large table occur once, and then their gradient can be read where it is.
    if (plain && end == begin + 1 && occurrences.source(begin).scale == 1.0F) {
      later_gradient = plain_terms.later_row(begin);
      if (reinterpret_cast<uintptr_t>(later_gradient) % cache_line != 0)
        __builtin_prefetch(later_gradient + width - 1, 0, 2);
      gradient = plain_terms.row(begin);
    } else {
      summer.sum(begin, end, task.scratch.values);
    }
    const int64_t number = occurrences.row(begin);
    const uint8_t* row_noise = stochastic || narrow_state ? noise.of_run(run) : nullptr;
    const auto prefetch_later = [&](int64_t column) OPSMITH_INLINE_LAMBDA {
      prefetch_line(later_row, column);
      __builtin_prefetch(later_gradient + column, 0, 2);
    };
    const TrainedRow<V, Element, may_be_narrow, decltype(prefetch_later)> row{
        table,
        number,
        gradient,
        {table.weights.at<Element>(number), stochastic ? row_noise : nullptr},
        {table.squares, number, row_noise, NoisyArray::squares},
        {table.momentum, number, row_noise, NoisyArray::momentum},
        prefetch_later};
    rule.apply(row);
    begin = end;
  }
}

template <class V>
void update(const UpdateTask& task) {
  with_float_type(task.table.weights.dtype, [&]<class Element>(Element) {
#define OPSMITH_UPDATE_BY(name, Rule) \
  if (task.step->settings.kind == OptimizerKind::name) return update_rows<V, Element, Rule>(task);
    OPSMITH_FOR_EACH_OPTIMIZER(OPSMITH_UPDATE_BY)
#undef OPSMITH_UPDATE_BY
  });
}

}  // namespace opsmith::OPSMITH_TARGET
