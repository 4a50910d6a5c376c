#pragma once

#include "kernels/embedding/optimizers/rule.h"

namespace opsmith::optimizers {

class Adam {
 public:
  static constexpr OptimizerTraits traits{.name = "adam",
                                          .squares = {StateShape::per_weight, "exp_avg_sq"},
                                          .momentum = {StateShape::per_weight, "exp_avg"},
                                          .narrow_state = true,
                                          .row_steps = {StateShape::per_row, "steps"},
                                          .weight_decay = WeightDecay::decoupled,
                                          .takes_rowwise_bias_correction = true};

  OPSMITH_INLINE explicit Adam(const OptimizerStep& step)
      : step_(step),
        decay_(static_cast<float>(step.settings.learning_rate * step.settings.weight_decay)),
        eps_(static_cast<float>(step.settings.eps)),
        beta1_(static_cast<float>(step.settings.beta1)),
        share1_(static_cast<float>(1 - step.settings.beta1)),
        beta2_(static_cast<float>(step.settings.beta2)),
        share2_(static_cast<float>(1 - step.settings.beta2)) {}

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
      const auto mean =
          V::fma(at.momentum(), V::splat(beta1_), V::mul(V::splat(share1_), gradient));
      at.set_momentum(mean);
      const auto squares = V::fma(at.squares(), V::splat(beta2_),
                                  V::mul(V::mul(V::splat(share2_), gradient), gradient));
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
  float beta1_, share1_;
  float beta2_, share2_;
};

}  // namespace opsmith::optimizers
