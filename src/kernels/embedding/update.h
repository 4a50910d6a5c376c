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
  const auto prefetch_run = [&](int64_t run) OPSMITH_INLINE_LAMBDA {
    const int64_t row = occurrences.row(static_cast<int64_t>(run_ends[run]) - 1);
    prefetch(table.weights.at(row), row_bytes);
    prefetch_state<momentum>(table.momentum, row);
    prefetch_state<squares>(table.squares, row);
    if (counts_steps) prefetch_state<StateShape::per_row>(table.steps.rows, row);
  };
  for (int64_t run = 0; run < distance && run < runs; ++run) prefetch_run(run);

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
    if (run + distance < runs) prefetch_run(run + distance);
    const auto end = static_cast<int64_t>(run_ends[run]);
    const float* gradient = task.scratch.values;
    // Most rows of a large table occur once, and then their gradient can be read where it is.
    if (plain && end == begin + 1 && occurrences.source(begin).scale == 1.0F) {
      plain_terms.prefetch_ahead(begin, 0, width);
      gradient = plain_terms.row(begin);
    } else {
      summer.sum(begin, end, task.scratch.values);
    }
    const int64_t number = occurrences.row(begin);
    const uint8_t* row_noise = stochastic || narrow_state ? noise.of_run(run) : nullptr;
    const TrainedRow<V, Element, may_be_narrow> row{
        table,
        number,
        gradient,
        {table.weights.at<Element>(number), stochastic ? row_noise : nullptr},
        {table.squares, number, row_noise, NoisyArray::squares},
        {table.momentum, number, row_noise, NoisyArray::momentum}};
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
