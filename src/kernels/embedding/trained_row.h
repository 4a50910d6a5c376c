#pragma once

// One row of a table and its state, as an optimizer's rule sees it on a CPU. optimizers/rule.h
// describes the members.

#include <cstdint>

#include "base/prefetch.h"
#include "kernels/embedding/kernels.h"
#include "kernels/embedding/rounding.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

/// A row of state with a number for each weight.
template <class V, bool may_be_narrow>
class StateRow {
 public:
  OPSMITH_INLINE StateRow(const Rows& state, int64_t row, const uint8_t* noise, NoisyArray array)
      : data_(state.at(row)),
        noise_(may_be_narrow && state.dtype != DType::float32
                   ? noise + 16 * first_noise_block(array, state.width)
                   : nullptr) {}

  OPSMITH_INLINE auto load(int64_t column, auto... count) const {
    if (may_be_narrow && noise_ != nullptr) return stored<BFloat16>().load(column, count...);
    return stored<float>().load(column, count...);
  }
  OPSMITH_INLINE void store(typename V::Float value, int64_t column, auto... count) const {
    if (may_be_narrow && noise_ != nullptr)
      return stored<BFloat16>().store(value, column, count...);
    stored<float>().store(value, column, count...);
  }

 private:
  template <class Element>
  OPSMITH_INLINE StoredRow<V, Element> stored() const {
    return {reinterpret_cast<Element*>(data_), noise_};
  }

  std::byte* data_;
  const uint8_t* noise_;  ///< Null for float32.
};

inline constexpr int64_t floats_in_line = cache_line / 4;

template <class V, class Element, bool narrow_state, class Prefetch>
struct TrainedRow {
  using Vector = V;

  template <bool partial>
  struct Columns {
    OPSMITH_INLINE auto gradient() const {
      return load(StoredRow<V, const float>{row.gradient, nullptr});
    }
    OPSMITH_INLINE auto weights() const { return load(row.weights); }
    OPSMITH_INLINE auto squares() const { return load(row.squares); }
    OPSMITH_INLINE auto momentum() const { return load(row.momentum); }
    OPSMITH_INLINE void set_weights(typename V::Float value) const { store(row.weights, value); }
    OPSMITH_INLINE void set_squares(typename V::Float value) const { store(row.squares, value); }
    OPSMITH_INLINE void set_momentum(typename V::Float value) const { store(row.momentum, value); }

    const TrainedRow& row;
    int64_t first;
    int64_t count = 0;

   private:
    OPSMITH_INLINE auto load(const auto& array) const {
      if constexpr (partial)
        return array.load(first, count);
      else
        return array.load(first);
    }
    OPSMITH_INLINE void store(const auto& array, typename V::Float value) const {
      if constexpr (partial)
        array.store(value, first, count);
      else
        array.store(value, first);
    }
  };

  OPSMITH_INLINE auto at(int64_t first, auto... rest) const {
    return Columns<(sizeof...(rest) > 0)>{*this, first, rest...};
  }

  OPSMITH_INLINE void for_each(const auto& body) const {
    int64_t first = 0;
    for (; first + floats_in_line <= width(); first += floats_in_line) {
      prefetch_later_row(first);
      for (int64_t i = 0; i < floats_in_line; i += V::lanes()) body(at(first + i));
    }
    if (first == width()) return;
    prefetch_later_row(first);
    simd::for_each_vector<V>(width() - first, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      body(at(first + i, rest...));
    });
  }
  OPSMITH_INLINE float sum_of_squares(const auto& term) const {
    const auto value = [&](int64_t first, auto... rest)
                           OPSMITH_INLINE_LAMBDA { return term(at(first, rest...)); };
    return simd::sum_of_products<V>(width(), value, value);
  }

  OPSMITH_INLINE int64_t width() const { return table.weights.width; }
  OPSMITH_INLINE float row_squares() const { return *table.squares.at<float>(number); }
  OPSMITH_INLINE void set_row_squares(float value) const {
    *table.squares.at<float>(number) = value;
  }
  OPSMITH_INLINE int64_t row_step() const { return table.steps.get(number); }
  OPSMITH_INLINE void set_row_step(int64_t step) const { table.steps.set(number, step); }

  const TrainedRows& table;
  int64_t number;
  const float* gradient;
  StoredRow<V, Element> weights;
  StateRow<V, narrow_state> squares;
  StateRow<V, narrow_state> momentum;
  /// Takes a column. A later row is prefetched a line at a time, between this one's arithmetic:
  /// with all its lines in one burst, a step took 5% longer for Adagrad and 10% for Adam, on Zen 3.
  const Prefetch& prefetch_later_row;
};

/// How many bytes a row has of one array of state.
template <StateShape shape>
OPSMITH_INLINE int64_t state_bytes(const Rows& state) {
  return shape == StateShape::none ? 0 : state.width * (state.dtype == DType::float32 ? 4 : 2);
}

/// Prefetches the line that holds one column of a row.
OPSMITH_INLINE void prefetch_column(const Rows& rows, int64_t row, int64_t column) {
  __builtin_prefetch(rows.at(row) + column * (rows.dtype == DType::float32 ? 4 : 2), 0, 2);
}

}  // namespace opsmith::OPSMITH_TARGET
