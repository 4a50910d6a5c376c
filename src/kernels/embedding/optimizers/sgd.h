#pragma once

#include "kernels/embedding/optimizers/rule.h"

namespace opsmith::optimizers {

class Sgd {
 public:
  static constexpr OptimizerTraits traits{.name = "sgd"};

  OPSMITH_INLINE explicit Sgd(const OptimizerStep& step)
      : rate_(static_cast<float>(step.settings.learning_rate)) {}

  template <class Row>
  OPSMITH_INLINE void apply(Row& row) const {
    using V = typename Row::Vector;
    row.for_each([&](const auto& at) OPSMITH_INLINE_LAMBDA {
      at.set_weights(V::fma(at.gradient(), V::splat(-rate_), at.weights()));
    });
  }

 private:
  float rate_;
};

}  // namespace opsmith::optimizers
