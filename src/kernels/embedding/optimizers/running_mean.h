#pragma once

#include "kernels/embedding/optimizers/rule.h"

namespace opsmith::optimizers {

/// A running mean that keeps `beta` of itself in each update.
class RunningMean {
 public:
  OPSMITH_INLINE explicit RunningMean(double beta)
      : kept_(static_cast<float>(beta)), share_(static_cast<float>(1 - beta)) {}

  template <class V>
  OPSMITH_INLINE auto of(auto mean, auto value) const {
    return V::fma(mean, V::splat(kept_), V::mul(V::splat(share_), value));
  }
  template <class V>
  OPSMITH_INLINE auto of_squares(auto mean, auto value) const {
    return V::fma(mean, V::splat(kept_), V::mul(V::mul(V::splat(share_), value), value));
  }
  /// Updates a row's one number with the mean square of its gradient, and returns it.
  OPSMITH_INLINE float update_row_squares(auto& row) const {
    const float sum = squares_of_gradient(row);
    const float squares =
        kept_ * row.row_squares() + share_ * (sum / static_cast<float>(row.width()));
    row.set_row_squares(squares);
    return squares;
  }

 private:
  float kept_;
  float share_;
};

}  // namespace opsmith::optimizers
