#pragma once

// An optimizer's rule is written once, and both the CPU's and the GPU's kernels run it. It is a
// class with `traits`, a constructor that takes an `OptimizerStep`, and `apply(row)`.
//
// A row has these members, where `Row::Vector` has splat, add, sub, mul, div, sqrt, fma, clamp and
// if_less:
//   for_each(body)           calls `body(at)` for vectors that cover the row's columns;
//   sum_of_squares(term)     the sum over the row of the squares of `term(at)`;
//   width();
//   row_squares(), row_step()   state with one number for the row, and set_row_squares(),
//   set_row_step().
// `at` has gradient(), weights(), squares() and momentum(), and set_weights() and so on for the
// last three. Columns past the row's end read as zero. Only the last pass over a row may set
// anything.

#include <cmath>
#include <cstdint>
#include <string_view>

#include "base/inline.h"
#include "opsmith/embedding.h"

namespace opsmith {

enum class StateShape : uint8_t { none, per_row, per_weight };

struct StateArray {
  StateShape shape = StateShape::none;
  std::string_view key{};  ///< Its name in a checkpoint.
};

/// Whether a rule takes `weight_decay`, and then by `weight_decay_mode` or in its own one way.
enum class WeightDecay : uint8_t { none, by_mode, by_formula };

/// The state that an optimizer keeps for each table, and the settings that it takes.
struct OptimizerTraits {
  std::string_view name;
  StateArray squares{};
  StateArray momentum{};
  bool narrow_state = false;  ///< Whether those with a number per weight may be bfloat16.
  /// It is kept only under global decay or row-wise bias correction.
  StateArray row_steps{};
  WeightDecay weight_decay = WeightDecay::none;
  bool takes_max_norm = false;
  bool takes_global_decay = false;
  bool takes_rowwise_bias_correction = false;
  bool takes_l1 = false;
};

/// What corrects the bias of two running means that started at zero.
struct BiasCorrection {
  OPSMITH_INLINE static BiasCorrection at(const EmbeddingOptimizer& optimizer, int64_t step) {
    const auto n = static_cast<double>(step);
    const double mean_share = 1 - pow(optimizer.beta1, n);
    return {static_cast<float>(optimizer.learning_rate / mean_share),
            static_cast<float>(1 / mean_share),
            static_cast<float>(1 / (1 - pow(optimizer.beta2, n)))};
  }

  float rate;  ///< The learning rate times `mean_scale`.
  float mean_scale;
  float squares_scale;
};

/// All that a rule knows of a step.
struct OptimizerStep {
  OPSMITH_INLINE bool counts_steps() const { return decays || settings.rowwise_bias_correction; }

  EmbeddingOptimizer settings;
  BiasCorrection correction;  ///< For `settings.step`.
  bool decays;
  GlobalDecay decay;
};

inline constexpr float least_normal = 0x1p-126F;

OPSMITH_INLINE float squares_of_gradient(auto& row) {
  return row.sum_of_squares([](const auto& at) OPSMITH_INLINE_LAMBDA { return at.gradient(); });
}

OPSMITH_INLINE float length_of_weights(auto& row) {
  return sqrtf(
      row.sum_of_squares([](const auto& at) OPSMITH_INLINE_LAMBDA { return at.weights(); }));
}

}  // namespace opsmith
