#pragma once

#include <cstdint>
#include <type_traits>

#include "base/half.h"
#include "base/prefetch.h"
#include "kernels/embedding/gradient_sum.h"
#include "kernels/embedding/kernels.h"
#include "kernels/embedding/optimizers.h"
#include "kernels/embedding/rounding.h"

namespace opsmith::OPSMITH_TARGET {

template <class V, class Element, class Optimizer>
[[gnu::noinline]] void update_rows(const UpdateTask& task) {
  const Optimizer optimizer(task);
  const Rows weights = task.table.weights;
  const Occurrences occurrences = task.occurrences;
  const uint64_t* run_ends = task.run_ends;
  const int64_t runs = task.runs;

  const int64_t row_bytes = weights.width * sizeof(Element);
  const int64_t distance = prefetch_distance(row_bytes + optimizer.state_bytes());
  const auto prefetch_run = [&](int64_t run) OPSMITH_INLINE_LAMBDA {
    const int64_t row = occurrences.row(static_cast<int64_t>(run_ends[run]) - 1);
    prefetch(weights.at(row), row_bytes);
    optimizer.prefetch_state(row);
  };
  for (int64_t run = 0; run < distance && run < runs; ++run) prefetch_run(run);
  const int64_t gradient_bytes = weights.width * (occurrences.dtype == DType::float32 ? 4 : 2);
  for (int64_t i = 0; i < distance && i < occurrences.count; ++i) {
    prefetch(occurrences.source(i).gradient, gradient_bytes);
  }

  const auto sum = gradient_summer<V>(occurrences, weights.width);
  const GradientTerms<V, float, false> plain_terms{occurrences, distance};
  const bool plain = occurrences.dtype == DType::float32 && !occurrences.clipped();
  const bool stochastic = !std::is_same_v<Element, float> && task.optimizer->stochastic_rounding;
  const bool narrow_state =
      std::is_same_v<Optimizer, Adam<V>> &&
      (task.table.momentum.dtype != DType::float32 || task.table.squares.dtype != DType::float32);
  RoundingNoise<V> noise(task, narrow_state ? noisy_arrays : 1);

  int64_t begin = 0;
  for (int64_t run = 0; run < runs; ++run) {
    if (run + distance < runs) prefetch_run(run + distance);
    const auto end = static_cast<int64_t>(run_ends[run]);
    const float* gradient = task.scratch.values;
    // Most rows of a large table occur once, and then their gradient can be read where it is.
    if (plain && end == begin + 1 && occurrences.source(begin).scale == 1.0F) {
      plain_terms.prefetch_ahead(begin, 0, weights.width);
      gradient = plain_terms.row(begin);
    } else {
      sum(task.occurrences, distance, begin, end, weights.width, task.scratch.values);
    }
    const int64_t row = occurrences.row(begin);
    const uint8_t* row_noise = stochastic || narrow_state ? noise.of_run(run) : nullptr;
    const StoredRow<V, Element> weight_row{weights.at<Element>(row),
                                           stochastic ? row_noise : nullptr};
    optimizer.apply(row, weight_row, gradient, row_noise);
    begin = end;
  }
}

template <class V>
void update(const UpdateTask& task) {
  const EmbeddingOptimizer& optimizer = *task.optimizer;
  const bool regularised =
      optimizer.weight_decay != 0 || optimizer.max_norm > 0 || task.global_decay != nullptr;
  with_float_type(task.table.weights.dtype, [&]<class Element>(Element) {
    switch (optimizer.kind) {
      case OptimizerKind::sgd:
        return update_rows<V, Element, Sgd<V>>(task);
      case OptimizerKind::adagrad:
        return update_rows<V, Element, Adagrad<V>>(task);
      case OptimizerKind::rowwise_adagrad:
        return regularised ? update_rows<V, Element, RowwiseAdagrad<V, true>>(task)
                           : update_rows<V, Element, RowwiseAdagrad<V, false>>(task);
      case OptimizerKind::adam:
        return update_rows<V, Element, Adam<V>>(task);
    }
  });
}

}  // namespace opsmith::OPSMITH_TARGET
