#pragma once

// The arithmetic of each optimizer on one row, which a group of threads passes over. Each has:
//   passes()                     how many times;
//   visit(pass, first, w, g)     on the last pass, updates the weights `w` and their state;
//                                on the others, returns a share of a sum;
//   conclude(pass, sum)          takes that sum;
//   store_row_state()            which one thread calls, after all have read it.

#include "gpu/dialect.h"

#include "gpu/embedding/occurrences.h"
#include "gpu/embedding/rounding.h"

namespace opsmith::gpu {

OPSMITH_DEVICE Columns columns_of(const Rows& rows, int64_t row, int64_t first) {
  return {rows.at(row), rows.dtype, first, rows.width};
}

struct OnePass {
  OPSMITH_DEVICE static int passes() { return 1; }
  OPSMITH_DEVICE static void conclude(int /*pass*/, float /*sum*/) {}
  OPSMITH_DEVICE static void store_row_state() {}
};

class Sgd : public OnePass {
 public:
  OPSMITH_DEVICE Sgd(const Update& task, const TrainedTable& /*table*/, int64_t /*row*/)
      : rate_(static_cast<float>(task.optimizer.learning_rate)) {}

  OPSMITH_DEVICE float visit(int /*pass*/, int64_t /*first*/, Quad& w, const Quad& g) const {
#pragma unroll
    for (int c = 0; c < trained_columns; ++c) w[c] = fmaf(g[c], -rate_, w[c]);
    return 0;
  }

 private:
  float rate_;
};

class Adagrad : public OnePass {
 public:
  OPSMITH_DEVICE Adagrad(const Update& task, const TrainedTable& table, int64_t row)
      : table_(table.rows),
        row_(row),
        rate_(static_cast<float>(task.optimizer.learning_rate)),
        eps_(static_cast<float>(task.optimizer.eps)) {}

  OPSMITH_DEVICE float visit(int /*pass*/, int64_t first, Quad& w, const Quad& g) const {
    const Columns state{table_.squares.at(row_), DType::float32, first, table_.squares.width};
    Quad squares = state.load<trained_columns>();
#pragma unroll
    for (int c = 0; c < trained_columns; ++c) {
      squares[c] = fmaf(g[c], g[c], squares[c]);
      w[c] = fmaf(g[c] / (sqrtf(squares[c]) + eps_), -rate_, w[c]);
    }
    state.store(squares);
    return 0;
  }

 private:
  const TrainedRows& table_;
  int64_t row_;
  float rate_;
  float eps_;
};

/// Its passes sum the gradient's squares, measure the new row if there is a limit, and write it.
class RowwiseAdagrad {
 public:
  OPSMITH_DEVICE RowwiseAdagrad(const Update& task, const TrainedTable& table, int64_t row)
      : task_(task),
        table_(table.rows),
        row_(row),
        squares_(*table.rows.squares.at<float>(row)),
        missed_decay_(task.decays ? decay_factor(task.decay, table.rows.steps.get(row)) : 1),
        l2_(decay_in_mode(task.optimizer, WeightDecayMode::l2)) {}

  OPSMITH_DEVICE int passes() const { return task_.optimizer.max_norm > 0 ? 3 : 2; }

  OPSMITH_DEVICE float visit(int pass, int64_t /*first*/, Quad& w, const Quad& g) const {
    float sum = 0;
#pragma unroll
    for (int c = 0; c < trained_columns; ++c) {
      float term = g[c];
      if (pass > 0) {
        term = w[c] = fmaf(g[c], -row_rate_, w[c] * keep_) * shrink_;
      } else if (l2_ != 0) {
        term = fmaf(w[c], l2_ * missed_decay_, g[c]);
      }
      sum = fmaf(term, term, sum);
    }
    return sum;
  }

  OPSMITH_DEVICE void conclude(int pass, float sum) {
    const EmbeddingOptimizer& settings = task_.optimizer;
    if (pass > 0) {
      const auto max_norm = static_cast<float>(settings.max_norm);
      if (sqrtf(sum) > max_norm) shrink_ = max_norm / sqrtf(sum);
      return;
    }
    const auto rate = static_cast<float>(settings.learning_rate);
    squares_ += sum / static_cast<float>(table_.weights.width);
    row_rate_ = rate / (sqrtf(squares_) + static_cast<float>(settings.eps));
    keep_ = missed_decay_ *
            (1 - row_rate_ * l2_ - rate * decay_in_mode(settings, WeightDecayMode::decoupled));
  }

  OPSMITH_DEVICE void store_row_state() const {
    *table_.squares.at<float>(row_) = squares_;
    if (task_.decays) table_.steps.set(row_, task_.decay.step);
  }

 private:
  const Update& task_;
  const TrainedRows& table_;
  int64_t row_;
  float squares_;
  float missed_decay_;
  float l2_;
  float row_rate_ = 0;
  float keep_ = 1;
  float shrink_ = 1;
};

class Adam : public OnePass {
 public:
  OPSMITH_DEVICE Adam(const Update& task, const TrainedTable& table, int64_t row)
      : settings_(task.optimizer),
        table_(table.rows),
        key_(table.rounding_key),
        row_(row),
        own_step_(settings_.rowwise_bias_correction ? table.rows.steps.get(row) + 1 : 0),
        correction_(settings_.rowwise_bias_correction ? adam_correction(settings_, own_step_)
                                                      : task.correction) {}

  OPSMITH_DEVICE float visit(int /*pass*/, int64_t first, Quad& w, const Quad& g) const {
    const Columns momentum = columns_of(table_.momentum, row_, first);
    const Columns squares = columns_of(table_.squares, row_, first);
    Quad m = momentum.load<trained_columns>();
    Quad v = squares.load<trained_columns>();
    const auto single = [](double value) { return static_cast<float>(value); };
    const float decay = single(settings_.learning_rate * settings_.weight_decay);
#pragma unroll
    for (int c = 0; c < trained_columns; ++c) {
      m[c] = fmaf(m[c], single(settings_.beta1), single(1 - settings_.beta1) * g[c]);
      v[c] = fmaf(v[c], single(settings_.beta2), single(1 - settings_.beta2) * g[c] * g[c]);
      const float direction =
          m[c] / (sqrtf(v[c] * correction_.squares_scale) + single(settings_.eps));
      w[c] = fmaf(direction, -correction_.rate, fmaf(w[c], -decay, w[c]));
    }
    store(momentum, NoisyArray::momentum, m);
    store(squares, NoisyArray::squares, v);
    return 0;
  }

  OPSMITH_DEVICE void store_row_state() const {
    if (settings_.rowwise_bias_correction) table_.steps.set(row_, own_step_);
  }

 private:
  OPSMITH_DEVICE void store(const Columns& to, NoisyArray array, const Quad& state) const {
    if (to.dtype == DType::float32) return to.store(state);
    store_stochastically(to, key_, row_, array, state);
  }

  const EmbeddingOptimizer& settings_;
  const TrainedRows& table_;
  PhiloxKey key_;
  int64_t row_;
  int64_t own_step_;
  AdamCorrection correction_;
};

}  // namespace opsmith::gpu
