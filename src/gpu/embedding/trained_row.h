#pragma once

// One row of a table and its state, as an optimizer's rule sees it on a GPU, where a group of
// threads shares the row. kernels/embedding/optimizers/rule.h describes the members.

#include "gpu/dialect.h"

#include "gpu/embedding/occurrences.h"
#include "gpu/embedding/rounding.h"

namespace opsmith::gpu {

OPSMITH_DEVICE Columns columns_of(const Rows& rows, int64_t row, int64_t first) {
  return {rows.at(row), rows.dtype, first, rows.width};
}

/// Arithmetic on the columns that one thread holds.
struct QuadVector {
  OPSMITH_DEVICE static Quad splat(float value) {
    return each([&](int) { return value; });
  }
  OPSMITH_DEVICE static Quad add(Quad a, Quad b) {
    return each([&](int c) { return a[c] + b[c]; });
  }
  OPSMITH_DEVICE static Quad sub(Quad a, Quad b) {
    return each([&](int c) { return a[c] - b[c]; });
  }
  OPSMITH_DEVICE static Quad mul(Quad a, Quad b) {
    return each([&](int c) { return a[c] * b[c]; });
  }
  OPSMITH_DEVICE static Quad div(Quad a, Quad b) {
    return each([&](int c) { return a[c] / b[c]; });
  }
  OPSMITH_DEVICE static Quad sqrt(Quad a) {
    return each([&](int c) { return sqrtf(a[c]); });
  }
  OPSMITH_DEVICE static Quad fma(Quad a, Quad b, Quad addend) {
    return each([&](int c) { return fmaf(a[c], b[c], addend[c]); });
  }
  OPSMITH_DEVICE static Quad if_less(Quad a, Quad b, Quad then, Quad otherwise) {
    return each([&](int c) { return a[c] < b[c] ? then[c] : otherwise[c]; });
  }
  OPSMITH_DEVICE static Quad clamp(Quad a, Quad low, Quad high) {
    return if_less(a, low, low, if_less(high, a, high, a));
  }

 private:
  template <class Value>
  OPSMITH_DEVICE static Quad each(const Value& value) {
    Quad result;
#pragma unroll
    for (int c = 0; c < quad_columns; ++c) result[c] = value(c);
    return result;
  }
};

class TrainedRow {
 public:
  using Vector = QuadVector;

  struct At {
    OPSMITH_DEVICE Quad gradient() const { return row.gradient_; }
    OPSMITH_DEVICE Quad weights() const { return load(row.table_.rows.weights); }
    OPSMITH_DEVICE Quad squares() const { return load(row.table_.rows.squares); }
    OPSMITH_DEVICE Quad momentum() const { return load(row.table_.rows.momentum); }
    OPSMITH_DEVICE void set_weights(const Quad& values) const {
      store(row.table_.rows.weights, NoisyArray::weights,
            row.task_.step->settings.stochastic_rounding, values);
    }
    OPSMITH_DEVICE void set_squares(const Quad& values) const {
      store(row.table_.rows.squares, NoisyArray::squares, true, values);
    }
    OPSMITH_DEVICE void set_momentum(const Quad& values) const {
      store(row.table_.rows.momentum, NoisyArray::momentum, true, values);
    }

    OPSMITH_DEVICE Quad load(const Rows& array) const {
      return columns_of(array, row.number_, first).load<quad_columns>();
    }
    OPSMITH_DEVICE void store(const Rows& array, NoisyArray noise, bool stochastic,
                              const Quad& values) const {
      const Columns to = columns_of(array, row.number_, first);
      if (to.dtype == DType::float32 || !stochastic) return to.store(values);
      store_stochastically(to, row.table_.rounding_key, row.number_, noise, values);
    }

    const TrainedRow& row;
    int64_t first;
  };

  /// For the row whose occurrences start at `begin`.
  OPSMITH_DEVICE TrainedRow(const Update& task, const Group& group, int64_t begin)
      : task_(task),
        group_(group),
        begin_(begin),
        end_(end_of_run(task.list, begin)),
        table_(table_of(task.list, row_at(task.list, begin))),
        number_(row_at(task.list, begin) - table_.first_row) {}

  template <class Body>
  OPSMITH_DEVICE void for_each(const Body& body) {
    const int64_t span = int64_t{quad_columns} * group_.size();
    for (int64_t first = int64_t{quad_columns} * group_.lane(); first < width(); first += span) {
      // A row that fits the group's registers has its gradient summed only once.
      if (!summed_ || width() > span)
        gradient_ = gradient_of_run(task_, begin_, end_, first, width());
      body(At{*this, first});
    }
    summed_ = true;
  }

  template <class Term>
  OPSMITH_DEVICE float sum_of_squares(const Term& term) {
    float sum = 0;
    for_each([&](const At& at) {
      const Quad values = term(at);
#pragma unroll
      for (int c = 0; c < quad_columns; ++c) sum = fmaf(values[c], values[c], sum);
    });
    return group_.sum(sum);
  }

  OPSMITH_DEVICE int64_t width() const { return table_.rows.weights.width; }
  OPSMITH_DEVICE float row_squares() const { return *table_.rows.squares.at<float>(number_); }
  OPSMITH_DEVICE int64_t row_step() const { return table_.rows.steps.get(number_); }
  OPSMITH_DEVICE void set_row_squares(float value) {
    new_squares_ = value;
    has_new_squares_ = true;
  }
  OPSMITH_DEVICE void set_row_step(int64_t step) {
    new_step_ = step;
    has_new_step_ = true;
  }

  /// One thread stores the state that the row has only one number of, after all have read it.
  OPSMITH_DEVICE void commit() const {
    sync_lanes(group_.lanes());
    if (group_.lane() != 0) return;
    if (has_new_squares_) *table_.rows.squares.at<float>(number_) = new_squares_;
    if (has_new_step_) table_.rows.steps.set(number_, new_step_);
  }

 private:
  const Update& task_;
  const Group& group_;
  int64_t begin_;
  int64_t end_;
  const TrainedTable& table_;
  int64_t number_;
  Quad gradient_{};
  bool summed_ = false;
  bool has_new_squares_ = false;
  bool has_new_step_ = false;
  float new_squares_ = 0;
  int64_t new_step_ = 0;
};

}  // namespace opsmith::gpu
