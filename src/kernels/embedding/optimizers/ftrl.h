#pragma once

#include "kernels/embedding/optimizers/rule.h"

namespace opsmith::optimizers {

/// FTRL-Proximal (McMahan and others, 2013). Its linear term is kept multiplied by the learning
/// rate, so a schedule may change that rate, or start it at zero, without moving the weights.
class Ftrl {
 public:
  static constexpr OptimizerTraits traits{.name = "ftrl",
                                          .squares = {StateShape::per_weight, "sum"},
                                          .momentum = {StateShape::per_weight, "linear"},
                                          .weight_decay = WeightDecay::by_formula,
                                          .takes_l1 = true};

  OPSMITH_INLINE explicit Ftrl(const OptimizerStep& step)
      : rate_(static_cast<float>(step.settings.learning_rate)),
        threshold_(static_cast<float>(step.settings.learning_rate * step.settings.l1)),
        damping_(static_cast<float>(step.settings.eps +
                                    step.settings.learning_rate * step.settings.weight_decay)) {}

  template <class Row>
  OPSMITH_INLINE void apply(Row& row) const {
    using V = typename Row::Vector;
    row.for_each([&](const auto& at) OPSMITH_INLINE_LAMBDA {
      const auto gradient = at.gradient(), weights = at.weights(), before = at.squares();
      const auto squares = V::fma(gradient, gradient, before);
      const auto root = V::sqrt(squares);
      const auto linear = V::fma(V::sub(V::sqrt(before), root), weights,
                                 V::fma(gradient, V::splat(rate_), at.momentum()));
      at.set_squares(squares);
      at.set_momentum(linear);
      const auto excess =
          V::sub(V::clamp(linear, V::splat(-threshold_), V::splat(threshold_)), linear);
      // The state says nothing yet of a weight that has had no gradient, so it keeps its value.
      at.set_weights(V::if_less(squares, V::splat(least_normal), weights,
                                V::div(excess, V::add(root, V::splat(damping_)))));
    });
  }

 private:
  float rate_;
  float threshold_;
  float damping_;
};

}  // namespace opsmith::optimizers
