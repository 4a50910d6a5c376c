#pragma once

#include "kernels/embedding/optimizers/running_mean.h"

namespace opsmith::optimizers {

/// Its `momentum` array holds the running mean of the squared steps.
class Adadelta {
 public:
  static constexpr OptimizerTraits traits{.name = "adadelta",
                                          .squares = {StateShape::per_weight, "square_avg"},
                                          .momentum = {StateShape::per_weight, "acc_delta"},
                                          .weight_decay = WeightDecay::by_formula};

  OPSMITH_INLINE explicit Adadelta(const OptimizerStep& step)
      : rate_(static_cast<float>(step.settings.learning_rate)),
        eps_(static_cast<float>(step.settings.eps)),
        decay_(static_cast<float>(step.settings.weight_decay)),
        mean_(step.settings.beta2) {}

  template <class Row>
  OPSMITH_INLINE void apply(Row& row) const {
    using V = typename Row::Vector;
    row.for_each([&](const auto& at) OPSMITH_INLINE_LAMBDA {
      const auto weights = at.weights(), steps = at.momentum();
      const auto gradient = V::fma(weights, V::splat(decay_), at.gradient());
      const auto squares = mean_.of_squares<V>(at.squares(), gradient);
      const auto ratio = V::div(V::add(steps, V::splat(eps_)), V::add(squares, V::splat(eps_)));
      const auto step = V::mul(V::sqrt(ratio), gradient);
      at.set_squares(squares);
      at.set_momentum(mean_.of_squares<V>(steps, step));
      at.set_weights(V::fma(step, V::splat(-rate_), weights));
    });
  }

 private:
  float rate_;
  float eps_;
  float decay_;
  RunningMean mean_;
};

}  // namespace opsmith::optimizers
