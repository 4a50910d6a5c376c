#pragma once

// A few rows times a matrix that is not packed, and whose columns are contiguous. Transposing it
// would take longer than the product, so vectors run along k, and their lanes are summed last.

#include <cstdint>
#include <utility>

#include "kernels/gemm/panel.h"
#include "simd/loops.h"
#include "simd/quads.h"

namespace opsmith::OPSMITH_TARGET {

/// `T` is a float type, or uint32 for four int8.
template <class V, class T>
struct DotArithmetic {
  OPSMITH_INLINE static auto zero() { return V::splat(0.0F); }
  OPSMITH_INLINE static auto load(const std::byte* column, int64_t k, auto... rest) {
    return V::load(reinterpret_cast<const T*>(column) + k, rest...);
  }
  OPSMITH_INLINE static auto add(auto sums, auto right, auto left) {
    return V::add_products(sums, right, left);
  }
  OPSMITH_INLINE static void store_total(float* to, auto sums) { *to = V::sum(sums); }
};

template <class V>
struct DotArithmetic<V, uint32_t> {
  OPSMITH_INLINE static auto zero() { return V::splat_bits(0); }
  OPSMITH_INLINE static auto load(const std::byte* column, int64_t k, auto... rest) {
    return V::bit_xor(V::as_bits(V::load(reinterpret_cast<const float*>(column) + k, rest...)),
                      V::splat_bits(0x80808080 ^ simd::quad_flip<V>));
  }
  OPSMITH_INLINE static auto add(auto sums, auto right, auto left) {
    return V::add_byte_quads(sums, right, V::as_bits(left));
  }
  OPSMITH_INLINE static void store_total(float* to, auto sums) {
    V::store(to, V::as_float(V::splat_last(V::running_sum(sums))), 1);
  }
};

inline constexpr int most_dot_rows = 6;

/// Low tiles take more columns, so that there are enough sums to hide their latency.
template <class V>
OPSMITH_INLINE constexpr int dot_columns(int64_t rows) {
  return rows <= 2 ? 4 : panel_vectors<V>;
}

/// Pass `pass` of `passes` over the columns from `first` on. Each prefetches its part of the next.
template <class V, class T, int columns, int... i>
OPSMITH_INLINE void multiply_dots(const Dots& dots, int64_t first, int64_t pass, int64_t passes,
                                  std::integer_sequence<int, i...> /*sums*/) {
  using A = DotArithmetic<V, T>;
  constexpr auto size = static_cast<int64_t>(sizeof(T));
  const int64_t stride = dots.right.column_stride;
  const int64_t depth = dots.right.rows;
  const std::byte* right = dots.right.data + first * stride;
  const std::byte* left = dots.left;
  const int64_t left_stride = dots.left_stride;
  const std::byte* ahead = right + columns * stride + depth * size * pass / passes;
  const int64_t ahead_step = (V::lanes() * size + passes - 1) / passes;
  // Past the last column, the first is summed again, and those sums are not stored.
  const std::byte* starts[columns];
  for (int j = 0; j < columns; ++j)
    starts[j] = right + (first + j < dots.right.columns ? j * stride : 0);
  [&](auto... sums) OPSMITH_INLINE_LAMBDA {
    simd::for_each_vector<V>(depth, [&](int64_t k, auto... rest) OPSMITH_INLINE_LAMBDA {
      for (int j = 0; j < columns; ++j) __builtin_prefetch(ahead + j * stride, 0, 2);
      ahead += ahead_step;
      const auto add = [&](int number, auto& sum) OPSMITH_INLINE_LAMBDA {
        const auto* row = reinterpret_cast<const float*>(left + number / columns * left_stride);
        sum = A::add(sum, A::load(starts[number % columns], k, rest...), V::load(row + k, rest...));
      };
      (add(i, sums), ...);
    });
    const auto store = [&](int number, auto sum) OPSMITH_INLINE_LAMBDA {
      const int64_t column = first + number % columns;
      auto* row = reinterpret_cast<float*>(dots.sums + number / columns * dots.sums_stride);
      if (column < dots.right.columns) A::store_total(row + column, sum);
    };
    (store(i, sums), ...);
  }((void(i), A::zero())...);
}

template <class V, class T, int rows, int columns>
void multiply_dots(const Dots& dots, int64_t first, int64_t pass, int64_t passes) {
  multiply_dots<V, T, columns>(dots, first, pass, passes,
                               std::make_integer_sequence<int, rows * columns>{});
}

template <class V, class T, int... row>
void multiply_dots(const Dots& dots, std::integer_sequence<int, row...> /*heights*/) {
  constexpr void (*tiles[])(const Dots&, int64_t, int64_t,
                            int64_t) = {multiply_dots<V, T, row + 1, dot_columns<V>(row + 1)>...};
  // Heights differ by at most one, and are at least 3 if there are several, so all are as wide.
  const int64_t passes = (dots.rows + most_dot_rows - 1) / most_dot_rows;
  const int64_t low = dots.rows / passes;
  const int64_t taller = dots.rows % passes;
  for (int64_t first = 0; first < dots.right.columns; first += dot_columns<V>(dots.rows)) {
    Dots part = dots;
    for (int64_t pass = 0; pass < passes; ++pass) {
      const int64_t height = low + (pass < taller);
      tiles[height - 1](part, first, pass, passes);
      part.left += height * dots.left_stride;
      part.sums += height * dots.sums_stride;
    }
  }
}

template <class V, class T>
void multiply_dots(const Dots& dots) {
  multiply_dots<V, T>(dots, std::make_integer_sequence<int, most_dot_rows>{});
}

template <class V>
void multiply_float_dots(const Dots& dots) {
  with_float_type(dots.right.dtype, [&]<class T>(T) { multiply_dots<V, T>(dots); });
}

}  // namespace opsmith::OPSMITH_TARGET
