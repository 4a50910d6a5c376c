#pragma once

// The weights of jagged attention, and their gradients, for the scores that a tile's queries see.

#include <cstdint>

#include "kernels/attention/kernels.h"
#include "simd/activations.h"
#include "simd/exp.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

/// Makes zeros of a row's first `keys` entries, except those that are seen.
template <class V>
OPSMITH_INLINE void clear_unseen(float* row, const SeenKeys& seen, int64_t keys) {
  if (seen.first > 0) __builtin_memset(row, 0, 4 * seen.first);
  if (seen.gap + 1 < seen.end) __builtin_memset(row + seen.gap, 0, 4 * (seen.end - 1 - seen.gap));
  int64_t i = seen.end / V::lanes() * V::lanes();
  if (i < seen.end) {
    V::store(row + i, V::first_from(V::load(row + i), seen.end - i, V::splat(0.0F)));
    i += V::lanes();
  }
  for (; i < keys; i += V::lanes()) V::store(row + i, V::splat(0.0F));
}

/// Calls `change(i)` with the place of each vector of row r that holds a key that it sees.
template <class V>
OPSMITH_INLINE void change_seen(const SeenScores& tile, int64_t r, const auto& change) {
  const SeenKeys seen = tile.seen[r];
  for (int64_t i = seen.first / V::lanes() * V::lanes(); i < seen.end; i += V::lanes())
    change(r * tile.stride + i);
  clear_unseen<V>(tile.weights + r * tile.stride, seen, tile.keys);
  if (tile.slopes != nullptr) clear_unseen<V>(tile.slopes + r * tile.stride, seen, tile.keys);
}

template <class V>
void silu_weights(const SeenScores& given) {
  const SeenScores tile = given;
  for (int64_t r = 0; r < tile.rows; ++r) {
    change_seen<V>(tile, r, [&](int64_t i) OPSMITH_INLINE_LAMBDA {
      const auto z = V::mul(V::load(tile.weights + i), V::splat(tile.scale));
      V::store(tile.weights + i, V::mul(z, simd::sigmoid<V>(z)));
    });
  }
}

template <class V>
void silu_gradients(const SeenScores& given) {
  const SeenScores tile = given;
  for (int64_t r = 0; r < tile.rows; ++r) {
    change_seen<V>(tile, r, [&](int64_t i) OPSMITH_INLINE_LAMBDA {
      const auto z = V::mul(V::load(tile.weights + i), V::splat(tile.scale));
      const auto gate = simd::sigmoid<V>(z);
      const auto weight = V::mul(z, gate);
      const auto slope = V::fma(weight, V::sub(V::splat(1.0F), gate), gate);
      V::store(tile.weights + i, weight);
      V::store(tile.slopes + i, V::mul(V::load(tile.slopes + i), slope));
    });
  }
}

template <class V>
void softmax_gradients(const SeenScores& given, const SoftmaxResults& forward) {
  const SeenScores tile = given;
  const SoftmaxResults results = forward;
  for (int64_t r = 0; r < tile.rows; ++r) {
    const auto row_of = [&](const float* array) OPSMITH_INLINE_LAMBDA {
      return [row = array + r * results.width](int64_t i, auto... rest)
                 OPSMITH_INLINE_LAMBDA { return V::load(row + i, rest...); };
    };
    // The weighted mean of a query's slopes, over all its keys, is this product.
    const auto mean = V::splat(
        simd::sum_of_products<V>(results.width, row_of(results.out), row_of(results.gradient)));
    const auto log_total = V::splat(results.log_totals[r * results.log_totals_stride]);
    change_seen<V>(tile, r, [&](int64_t i) OPSMITH_INLINE_LAMBDA {
      const auto weight = simd::exp_of_nonpositive<V>(
          V::sub(V::mul(V::load(tile.weights + i), V::splat(tile.scale)), log_total));
      V::store(tile.weights + i, weight);
      V::store(tile.slopes + i, V::mul(weight, V::sub(V::load(tile.slopes + i), mean)));
    });
  }
}

}  // namespace opsmith::OPSMITH_TARGET
