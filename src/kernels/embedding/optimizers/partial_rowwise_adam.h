#pragma once

#include "kernels/embedding/optimizers/running_mean.h"

namespace opsmith::optimizers {

class PartialRowwiseAdam {
 public:
  static constexpr OptimizerTraits traits{.name = "partial_rowwise_adam",
                                          .squares = {StateShape::per_row, "exp_avg_sq"},
                                          .momentum = {StateShape::per_weight, "exp_avg"},
                                          .narrow_state = true,
                                          .weight_decay = WeightDecay::by_formula};

  OPSMITH_INLINE explicit PartialRowwiseAdam(const OptimizerStep& step)
      : correction_(step.correction),
        decay_(static_cast<float>(step.settings.learning_rate * step.settings.weight_decay)),
        eps_(static_cast<float>(step.settings.eps)),
        mean_(step.settings.beta1),
        squares_(step.settings.beta2) {}

  template <class Row>
  OPSMITH_INLINE void apply(Row& row) const {
    using V = typename Row::Vector;
    const float squares = squares_.update_row_squares(row);
    const float rate = correction_.rate / (sqrtf(squares * correction_.squares_scale) + eps_);
    row.for_each([&](const auto& at) OPSMITH_INLINE_LAMBDA {
      const auto mean = mean_.of<V>(at.momentum(), at.gradient());
      at.set_momentum(mean);
      const auto weights = at.weights();
      at.set_weights(V::fma(mean, V::splat(-rate), V::fma(weights, V::splat(-decay_), weights)));
    });
  }

 private:
  BiasCorrection correction_;
  float decay_;
  float eps_;
  RunningMean mean_;
  RunningMean squares_;
};

}  // namespace opsmith::optimizers
