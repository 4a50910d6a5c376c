#pragma once

#include "kernels/embedding/optimizers/running_mean.h"

namespace opsmith::optimizers {

class Rmsprop {
 public:
  static constexpr OptimizerTraits traits{.name = "rmsprop",
                                          .squares = {StateShape::per_weight, "square_avg"},
                                          .weight_decay = WeightDecay::by_formula};

  OPSMITH_INLINE explicit Rmsprop(const OptimizerStep& step)
      : rate_(static_cast<float>(step.settings.learning_rate)),
        eps_(static_cast<float>(step.settings.eps)),
        decay_(static_cast<float>(step.settings.weight_decay)),
        mean_(step.settings.beta2) {}

  template <class Row>
  OPSMITH_INLINE void apply(Row& row) const {
    using V = typename Row::Vector;
    row.for_each([&](const auto& at) OPSMITH_INLINE_LAMBDA {
      const auto weights = at.weights();
      const auto gradient = V::fma(weights, V::splat(decay_), at.gradient());
      const auto squares = mean_.of_squares<V>(at.squares(), gradient);
      at.set_squares(squares);
      const auto direction = V::div(gradient, V::add(V::sqrt(squares), V::splat(eps_)));
      at.set_weights(V::fma(direction, V::splat(-rate_), weights));
    });
  }

 private:
  float rate_;
  float eps_;
  float decay_;
  RunningMean mean_;
};

}  // namespace opsmith::optimizers
