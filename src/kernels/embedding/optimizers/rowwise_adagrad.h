#pragma once

#include "kernels/embedding/optimizers/rule.h"
#include "kernels/embedding/table_rows.h"

namespace opsmith::optimizers {

class RowwiseAdagrad {
 public:
  static constexpr OptimizerTraits traits{.name = "rowwise_adagrad",
                                          .squares = {StateShape::per_row, "sum"},
                                          .row_steps = {StateShape::per_row, "last_step"},
                                          .weight_decay = WeightDecay::by_mode,
                                          .takes_max_norm = true,
                                          .takes_global_decay = true};

  OPSMITH_INLINE explicit RowwiseAdagrad(const OptimizerStep& step)
      : global_decay_(step.decays ? &step.decay : nullptr),
        rate_(static_cast<float>(step.settings.learning_rate)),
        eps_(static_cast<float>(step.settings.eps)),
        l2_(decay_in_mode(step.settings, WeightDecayMode::l2)),
        decoupled_(decay_in_mode(step.settings, WeightDecayMode::decoupled)),
        max_norm_(static_cast<float>(step.settings.max_norm)),
        regularised_(global_decay_ != nullptr || l2_ != 0 || decoupled_ != 0 || max_norm_ > 0) {}

  template <class Row>
  OPSMITH_INLINE void apply(Row& row) const {
    using V = typename Row::Vector;
    if (regularised_) return apply_regularised(row);
    const float rate = next_rate(row, squares_of_gradient(row));
    row.for_each([&](const auto& at) OPSMITH_INLINE_LAMBDA {
      at.set_weights(V::fma(at.gradient(), V::splat(-rate), at.weights()));
    });
  }

 private:
  /// Adds the mean of a gradient's squares to the row's state, and returns the row's rate.
  OPSMITH_INLINE float next_rate(auto& row, float sum) const {
    const float squares = row.row_squares() + sum / static_cast<float>(row.width());
    row.set_row_squares(squares);
    return rate_ / (sqrtf(squares) + eps_);
  }

  template <class Row>
  OPSMITH_INLINE void apply_regularised(Row& row) const {
    using V = typename Row::Vector;
    float missed_decay = 1;
    if (global_decay_ != nullptr) {
      missed_decay = decay_factor(*global_decay_, row.row_step());
      row.set_row_step(global_decay_->step);
    }
    const float sum = row.sum_of_squares([&](const auto& at) OPSMITH_INLINE_LAMBDA {
      return l2_ == 0 ? at.gradient()
                      : V::fma(at.weights(), V::splat(l2_ * missed_decay), at.gradient());
    });
    const float row_rate = next_rate(row, sum);
    const float keep = missed_decay * (1 - row_rate * l2_ - rate_ * decoupled_);
    const auto updated = [&](const auto& at) OPSMITH_INLINE_LAMBDA {
      return V::fma(at.gradient(), V::splat(-row_rate), V::mul(at.weights(), V::splat(keep)));
    };
    // The new row is measured before it is stored, so that 16-bit weights are rounded only once.
    const float norm = max_norm_ > 0 ? sqrtf(row.sum_of_squares(updated)) : 0;
    const float shrink = norm > max_norm_ ? max_norm_ / norm : 1;
    row.for_each([&](const auto& at) OPSMITH_INLINE_LAMBDA {
      at.set_weights(V::mul(updated(at), V::splat(shrink)));
    });
  }

  OPSMITH_INLINE static float decay_in_mode(const EmbeddingOptimizer& settings,
                                            WeightDecayMode mode) {
    return settings.weight_decay_mode == mode ? static_cast<float>(settings.weight_decay) : 0;
  }

  const GlobalDecay* global_decay_;
  float rate_;
  float eps_;
  float l2_;
  float decoupled_;
  float max_norm_;
  bool regularised_;
};

}  // namespace opsmith::optimizers
