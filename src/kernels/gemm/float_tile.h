#pragma once

// The float32 and float64 microkernel.

#include <cstdint>
#include <utility>

#include "kernels/gemm/panel.h"
#include "simd/math.h"

namespace opsmith::OPSMITH_TARGET {

/// Where a tile has got to in its prefetching.
struct Ahead {
  OPSMITH_INLINE explicit Ahead(const Tile& tile)
      : right(tile.ahead),
        right_step(tile.ahead_step),
        left(tile.left_ahead),
        left_step(tile.left_ahead_step) {}
  const std::byte* right;
  int64_t right_step;
  const std::byte* left;
  int64_t left_step;
};

/// Calls `step(i)` for i in [begin, end), and prefetches meanwhile.
template <class V>
OPSMITH_INLINE void for_each_step(int64_t begin, int64_t end, Ahead& ahead, const auto& step) {
  int64_t i = begin;
  for (; i + 4 <= end; i += 4) {
    for (int64_t pair = 0; pair < 2; ++pair) {
      for (int64_t line = 0; line < panel_columns<V>() * 4; line += 64)
        __builtin_prefetch(ahead.right + line, 0, 2);
      ahead.right += ahead.right_step;
    }
    __builtin_prefetch(ahead.left, 0, 2);
    ahead.left += ahead.left_step;
    step(i);
    step(i + 1);
    step(i + 2);
    step(i + 3);
  }
  for (; i < end; ++i) step(i);
}

// `F` is V or its doubles. Sum number i is row i / vectors, and they are a parameter pack because
// scalable vectors cannot form an array.
template <class V, class F, class T, int... i>
OPSMITH_INLINE void multiply_floats(const Tile& tile, std::integer_sequence<int, i...> /*sums*/) {
  constexpr int vectors = panel_vectors<V>;
  const std::byte* left = tile.left;
  const int64_t stride = tile.left_stride;
  const auto* right = reinterpret_cast<const T*>(tile.right);
  Ahead ahead(tile);
  [&](auto... sums) OPSMITH_INLINE_LAMBDA {
    for_each_step<V>(0, tile.steps, ahead, [&](int64_t k) OPSMITH_INLINE_LAMBDA {
      ((sums = F::add_products(
            sums, simd::load_factor<F>(reinterpret_cast<const T*>(left + i / vectors * stride) + k),
            F::load(right + (k * vectors + i % vectors) * F::lanes()))),
       ...);
    });
    std::byte* to = tile.sums;
    const int64_t to_stride = tile.sums_stride;
    const auto total = [&](int number) OPSMITH_INLINE_LAMBDA {
      return reinterpret_cast<T*>(to + number / vectors * to_stride) +
             number % vectors * F::lanes();
    };
    if (!tile.overwrite) ((sums = F::add(sums, F::load(total(i)))), ...);
    (F::store(total(i), sums), ...);
  }((void(i), F::splat(T{0}))...);
}

template <class V, class F, class T, int rows>
void multiply_floats(const Tile& tile) {
  multiply_floats<V, F, T>(tile, std::make_integer_sequence<int, rows * panel_vectors<V>>{});
}

}  // namespace opsmith::OPSMITH_TARGET
