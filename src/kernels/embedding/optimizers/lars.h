#pragma once

#include "kernels/embedding/optimizers/rule.h"

namespace opsmith::optimizers {

/// Descent with momentum, at a rate in proportion to the row's length over its gradient's.
class Lars {
 public:
  static constexpr OptimizerTraits traits{.name = "lars",
                                          .momentum = {StateShape::per_weight, "momentum_buffer"},
                                          .weight_decay = WeightDecay::by_formula};

  OPSMITH_INLINE explicit Lars(const OptimizerStep& step)
      : rate_(static_cast<float>(step.settings.learning_rate * step.settings.eta)),
        decay_(static_cast<float>(step.settings.weight_decay)),
        momentum_(static_cast<float>(step.settings.beta1)) {}

  template <class Row>
  OPSMITH_INLINE void apply(Row& row) const {
    using V = typename Row::Vector;
    const float length = length_of_weights(row);
    const float pull = sqrtf(squares_of_gradient(row)) + decay_ * length;
    const float rate = pull == 0 ? 0 : rate_ * (length / pull);
    row.for_each([&](const auto& at) OPSMITH_INLINE_LAMBDA {
      const auto weights = at.weights();
      const auto gradient = V::fma(weights, V::splat(decay_), at.gradient());
      const auto velocity =
          V::fma(at.momentum(), V::splat(momentum_), V::mul(gradient, V::splat(rate)));
      at.set_momentum(velocity);
      at.set_weights(V::sub(weights, velocity));
    });
  }

 private:
  float rate_;
  float decay_;
  float momentum_;
};

}  // namespace opsmith::optimizers
