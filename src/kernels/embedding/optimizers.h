#pragma once

// The arithmetic of each optimizer on one row. Each class has:
//   state_bytes()          how much state a row has;
//   prefetch_state(row)    starts loading it;
//   apply(row, weights, gradient, noise)
//                          updates the row, given as a StoredRow, and its state. `noise` is the
//                          row's random bytes, which only 16-bit state needs.

#include <cstdint>

#include "base/inline.h"
#include "base/prefetch.h"
#include "kernels/embedding/kernels.h"
#include "kernels/embedding/rounding.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

template <class V>
class Sgd {
 public:
  explicit Sgd(const UpdateTask& task)
      : width_(task.table.weights.width),
        rate_(static_cast<float>(task.optimizer->learning_rate)) {}

  OPSMITH_INLINE static int64_t state_bytes() { return 0; }
  OPSMITH_INLINE static void prefetch_state(int64_t /*row*/) {}

  OPSMITH_INLINE void apply(int64_t /*row*/, const auto& weights, const float* gradient,
                            const uint8_t* /*noise*/) const {
    const auto minus_rate = V::splat(-rate_);
    simd::for_each_vector<V>(width_, [&](int64_t d, auto... rest) OPSMITH_INLINE_LAMBDA {
      const auto g = V::load(gradient + d, rest...);
      weights.store(V::fma(g, minus_rate, weights.load(d, rest...)), d, rest...);
    });
  }

 private:
  int64_t width_;
  float rate_;
};

template <class V>
class Adagrad {
 public:
  explicit Adagrad(const UpdateTask& task)
      : squares_(task.table.squares),
        rate_(static_cast<float>(task.optimizer->learning_rate)),
        eps_(static_cast<float>(task.optimizer->eps)) {}

  OPSMITH_INLINE int64_t state_bytes() const { return squares_.width * sizeof(float); }
  OPSMITH_INLINE void prefetch_state(int64_t row) const {
    prefetch(squares_.at(row), state_bytes());
  }

  OPSMITH_INLINE void apply(int64_t row, const auto& weights, const float* gradient,
                            const uint8_t* /*noise*/) const {
    auto* squares = squares_.at<float>(row);
    const auto minus_rate = V::splat(-rate_);
    const auto eps = V::splat(eps_);
    simd::for_each_vector<V>(squares_.width, [&](int64_t d, auto... rest) OPSMITH_INLINE_LAMBDA {
      const auto g = V::load(gradient + d, rest...);
      const auto h = V::fma(g, g, V::load(squares + d, rest...));
      V::store(squares + d, h, rest...);
      const auto direction = V::div(g, V::add(V::sqrt(h), eps));
      weights.store(V::fma(direction, minus_rate, weights.load(d, rest...)), d, rest...);
    });
  }

 private:
  Rows squares_;
  float rate_;
  float eps_;
};

/// `regularised` covers weight decay and max_norm, which the common case should not pay for.
template <class V, bool regularised>
class RowwiseAdagrad {
 public:
  explicit RowwiseAdagrad(const UpdateTask& task)
      : squares_(task.table.squares),
        steps_(task.table.steps),
        global_decay_(task.global_decay),
        unlimited_(task.scratch.values),
        width_(task.table.weights.width),
        rate_(static_cast<float>(task.optimizer->learning_rate)),
        eps_(static_cast<float>(task.optimizer->eps)),
        l2_(decay_in_mode(*task.optimizer, WeightDecayMode::l2)),
        decoupled_(decay_in_mode(*task.optimizer, WeightDecayMode::decoupled)),
        max_norm_(static_cast<float>(task.optimizer->max_norm)) {}

  OPSMITH_INLINE static int64_t state_bytes() { return sizeof(float); }
  OPSMITH_INLINE void prefetch_state(int64_t row) const {
    __builtin_prefetch(squares_.at(row));
    if (regularised && global_decay_ != nullptr) __builtin_prefetch(steps_.rows.at(row));
  }

  OPSMITH_INLINE void apply(int64_t row, const auto& weights, const float* gradient,
                            const uint8_t* /*noise*/) const {
    float missed_decay = 1;
    if (regularised && global_decay_ != nullptr) {
      missed_decay = decay_factor(*global_decay_, steps_.get(row));
      steps_.set(row, global_decay_->step);
    }
    const auto penalised = [&](int64_t d, auto... rest) OPSMITH_INLINE_LAMBDA {
      const auto g = V::load(gradient + d, rest...);
      if (!regularised || l2_ == 0) return g;
      return V::fma(weights.load(d, rest...), V::splat(l2_ * missed_decay), g);
    };
    float& squares = *squares_.at<float>(row);
    squares += simd::sum_of_products<V>(width_, penalised, penalised) / static_cast<float>(width_);
    const float row_rate = rate_ / (__builtin_sqrtf(squares) + eps_);

    const auto minus_rate = V::splat(-row_rate);
    const auto keep = V::splat(missed_decay * (1 - row_rate * l2_ - rate_ * decoupled_));
    const auto updated = [&](int64_t d, auto... rest) OPSMITH_INLINE_LAMBDA {
      const auto w = weights.load(d, rest...);
      return V::fma(V::load(gradient + d, rest...), minus_rate, regularised ? V::mul(w, keep) : w);
    };
    if (regularised && max_norm_ > 0) return store_within_norm(weights, updated);
    simd::for_each_vector<V>(width_, [&](int64_t d, auto... rest) OPSMITH_INLINE_LAMBDA {
      weights.store(updated(d, rest...), d, rest...);
    });
  }

 private:
  // Goes through float32 scratch, so that 16-bit weights are still rounded only once.
  OPSMITH_INLINE void store_within_norm(const auto& weights, const auto& updated) const {
    simd::for_each_vector<V>(width_, [&](int64_t d, auto... rest) OPSMITH_INLINE_LAMBDA {
      V::store(unlimited_ + d, updated(d, rest...), rest...);
    });
    const auto value = [&](int64_t d, auto... rest)
                           OPSMITH_INLINE_LAMBDA { return V::load(unlimited_ + d, rest...); };
    const float norm = __builtin_sqrtf(simd::sum_of_products<V>(width_, value, value));
    const auto shrink = V::splat(norm > max_norm_ ? max_norm_ / norm : 1.0F);
    simd::for_each_vector<V>(width_, [&](int64_t d, auto... rest) OPSMITH_INLINE_LAMBDA {
      weights.store(V::mul(value(d, rest...), shrink), d, rest...);
    });
  }

  Rows squares_;
  RowSteps steps_;
  const GlobalDecay* global_decay_;
  float* unlimited_;  // May hold the gradient too: each element is read before it is replaced.
  int64_t width_;
  float rate_;
  float eps_;
  float l2_;
  float decoupled_;
  float max_norm_;
};

template <class V>
class Adam {
 public:
  explicit Adam(const UpdateTask& task)
      : table_(task.table),
        optimizer_(*task.optimizer),
        common_correction_(adam_correction(optimizer_, optimizer_.step)) {}

  OPSMITH_INLINE int64_t state_bytes() const {
    return row_bytes(table_.momentum) + row_bytes(table_.squares);
  }
  OPSMITH_INLINE void prefetch_state(int64_t row) const {
    prefetch(table_.momentum.at(row), row_bytes(table_.momentum));
    prefetch(table_.squares.at(row), row_bytes(table_.squares));
    if (optimizer_.rowwise_bias_correction) __builtin_prefetch(table_.steps.rows.at(row));
  }

  OPSMITH_INLINE void apply(int64_t row, const auto& weights, const float* gradient,
                            const uint8_t* noise) const {
    AdamCorrection correction = common_correction_;
    if (optimizer_.rowwise_bias_correction) {
      const int64_t step = table_.steps.get(row) + 1;
      table_.steps.set(row, step);
      correction = adam_correction(optimizer_, step);
    }
    const auto minus_rate = V::splat(-correction.rate);
    const auto squares_scale = V::splat(correction.squares_scale);
    const auto minus_decay = splat(-optimizer_.learning_rate * optimizer_.weight_decay);
    const auto eps = splat(optimizer_.eps);
    const auto beta1 = splat(optimizer_.beta1), share1 = splat(1 - optimizer_.beta1);
    const auto beta2 = splat(optimizer_.beta2), share2 = splat(1 - optimizer_.beta2);
    const StateRow momentum = state_row(table_.momentum, row, noise, NoisyArray::momentum);
    const StateRow squares = state_row(table_.squares, row, noise, NoisyArray::squares);
    simd::for_each_vector<V>(
        table_.weights.width, [&](int64_t d, auto... rest) OPSMITH_INLINE_LAMBDA {
          const auto g = V::load(gradient + d, rest...);
          const auto m = average(momentum, beta1, V::mul(share1, g), d, rest...);
          const auto v = average(squares, beta2, V::mul(V::mul(share2, g), g), d, rest...);
          const auto direction = V::div(m, V::add(V::sqrt(V::mul(v, squares_scale)), eps));
          const auto w = weights.load(d, rest...);
          weights.store(V::fma(direction, minus_rate, V::fma(w, minus_decay, w)), d, rest...);
        });
  }

 private:
  using Float = typename V::Float;

  OPSMITH_INLINE static Float splat(double value) { return V::splat(static_cast<float>(value)); }
  OPSMITH_INLINE static int64_t row_bytes(const Rows& state) {
    return state.width * (state.dtype == DType::float32 ? sizeof(float) : sizeof(BFloat16));
  }

  struct StateRow {
    std::byte* data;
    const uint8_t* noise;  // Null for float32.
  };

  OPSMITH_INLINE static StateRow state_row(const Rows& state, int64_t row, const uint8_t* noise,
                                           NoisyArray array) {
    if (state.dtype == DType::float32) return {state.at(row), nullptr};
    return {state.at(row), noise + 16 * first_noise_block(array, state.width)};
  }

  // state = keep * state + term. Returns the new value before it is rounded for storage.
  OPSMITH_INLINE static Float average(const StateRow& state, Float keep, Float term, int64_t d,
                                      auto... rest) {
    const auto advance = [&]<class Element>(Element) OPSMITH_INLINE_LAMBDA {
      const StoredRow<V, Element> stored{reinterpret_cast<Element*>(state.data), state.noise};
      const Float value = V::fma(stored.load(d, rest...), keep, term);
      stored.store(value, d, rest...);
      return value;
    };
    return state.noise == nullptr ? advance(float{}) : advance(BFloat16{});
  }

  TrainedRows table_;
  EmbeddingOptimizer optimizer_;
  AdamCorrection common_correction_;
};

}  // namespace opsmith::OPSMITH_TARGET
