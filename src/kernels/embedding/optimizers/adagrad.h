#pragma once

#include "kernels/embedding/optimizers/rule.h"

namespace opsmith::optimizers {

class Adagrad {
 public:
  static constexpr OptimizerTraits traits{.name = "adagrad",
                                          .squares = {StateShape::per_weight, "sum"}};

  OPSMITH_INLINE explicit Adagrad(const OptimizerStep& step)
      : rate_(static_cast<float>(step.settings.learning_rate)),
        eps_(static_cast<float>(step.settings.eps)) {}

  template <class Row>
  OPSMITH_INLINE void apply(Row& row) const {
    using V = typename Row::Vector;
    row.for_each([&](const auto& at) OPSMITH_INLINE_LAMBDA {
      const auto gradient = at.gradient();
      const auto squares = V::fma(gradient, gradient, at.squares());
      at.set_squares(squares);
      const auto direction = V::div(gradient, V::add(V::sqrt(squares), V::splat(eps_)));
      at.set_weights(V::fma(direction, V::splat(-rate_), at.weights()));
    });
  }

 private:
  float rate_;
  float eps_;
};

}  // namespace opsmith::optimizers
