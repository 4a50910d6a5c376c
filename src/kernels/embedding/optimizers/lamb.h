#pragma once

#include "kernels/embedding/optimizers/running_mean.h"

namespace opsmith::optimizers {

/// Adam's direction, with a length in proportion to the row's own.
template <StateShape squares_shape>
class BasicLamb {
  static constexpr bool rowwise = squares_shape == StateShape::per_row;

 public:
  static constexpr OptimizerTraits traits{.name = rowwise ? "partial_rowwise_lamb" : "lamb",
                                          .squares = {squares_shape, "exp_avg_sq"},
                                          .momentum = {StateShape::per_weight, "exp_avg"},
                                          .weight_decay = WeightDecay::by_formula};

  OPSMITH_INLINE explicit BasicLamb(const OptimizerStep& step)
      : correction_(step.correction),
        rate_(static_cast<float>(step.settings.learning_rate)),
        decay_(static_cast<float>(step.settings.weight_decay)),
        // With no eps, the zeros past a row's end would put 0 / 0 into its length.
        eps_(fmaxf(static_cast<float>(step.settings.eps), least_normal)),
        mean_(step.settings.beta1),
        squares_(step.settings.beta2) {}

  template <class Row>
  OPSMITH_INLINE void apply(Row& row) const {
    using V = typename Row::Vector;
    float row_factor = correction_.mean_scale;
    if constexpr (rowwise)
      row_factor /= sqrtf(squares_.update_row_squares(row) * correction_.squares_scale) + eps_;
    const auto mean = [&](const auto& at) OPSMITH_INLINE_LAMBDA {
      return mean_.of<V>(at.momentum(), at.gradient());
    };
    const auto squares = [&](const auto& at) OPSMITH_INLINE_LAMBDA {
      return squares_.of_squares<V>(at.squares(), at.gradient());
    };
    const auto direction = [&](const auto& at) OPSMITH_INLINE_LAMBDA {
      auto scaled = V::mul(mean(at), V::splat(row_factor));
      if constexpr (!rowwise) {
        const auto spread = V::sqrt(V::mul(squares(at), V::splat(correction_.squares_scale)));
        scaled = V::div(scaled, V::add(spread, V::splat(eps_)));
      }
      return V::fma(at.weights(), V::splat(decay_), scaled);
    };
    const float length = sqrtf(row.sum_of_squares(direction));
    const float rate = length == 0 ? 0 : rate_ * (length_of_weights(row) / length);
    row.for_each([&](const auto& at) OPSMITH_INLINE_LAMBDA {
      const auto weights = V::fma(direction(at), V::splat(-rate), at.weights());
      if constexpr (!rowwise) at.set_squares(squares(at));
      at.set_momentum(mean(at));
      at.set_weights(weights);
    });
  }

 private:
  BiasCorrection correction_;
  float rate_;
  float decay_;
  float eps_;
  RunningMean mean_;
  RunningMean squares_;
};

using Lamb = BasicLamb<StateShape::per_weight>;
using PartialRowwiseLamb = BasicLamb<StateShape::per_row>;

}  // namespace opsmith::optimizers
