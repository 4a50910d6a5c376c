#pragma once

#include "kernels/embedding/optimizers/running_mean.h"

namespace opsmith::optimizers {

class Adam {
 public:
  static constexpr OptimizerTraits traits{.name = "adam",
                                          .squares = {StateShape::per_weight, "exp_avg_sq"},
                                          .momentum = {StateShape::per_weight, "exp_avg"},
                                          .narrow_state = true,
                                          .row_steps = {StateShape::per_row, "steps"},
                                          .weight_decay = WeightDecay::by_formula,
                                          .takes_rowwise_bias_correction = true};

  OPSMITH_INLINE explicit Adam(const OptimizerStep& step)
      : step_(step),
        decay_(static_cast<float>(step.settings.learning_rate * step.settings.weight_decay)),
        eps_(static_cast<float>(step.settings.eps)),
        mean_(step.settings.beta1),
        squares_(step.settings.beta2) {}

  template <class Row>
  OPSMITH_INLINE void apply(Row& row) const {
    using V = typename Row::Vector;
    BiasCorrection correction = step_.correction;
    if (step_.settings.rowwise_bias_correction) {
      const int64_t updates = row.row_step() + 1;
      row.set_row_step(updates);
      correction = BiasCorrection::at(step_.settings, updates);
    }
    row.for_each([&](const auto& at) OPSMITH_INLINE_LAMBDA {
      const auto gradient = at.gradient();
      const auto mean = mean_.of<V>(at.momentum(), gradient);
      at.set_momentum(mean);
      const auto squares = squares_.of_squares<V>(at.squares(), gradient);
      at.set_squares(squares);
      const auto spread =
          V::add(V::sqrt(V::mul(squares, V::splat(correction.squares_scale))), V::splat(eps_));
      const auto weights = at.weights();
      at.set_weights(V::fma(V::div(mean, spread), V::splat(-correction.rate),
                            V::fma(weights, V::splat(-decay_), weights)));
    });
  }

 private:
  const OptimizerStep& step_;
  float decay_;
  float eps_;
  RunningMean mean_;
  RunningMean squares_;
};

}  // namespace opsmith::optimizers
