#pragma once

// One float32 row times a matrix that is not packed. Each element is needed once, so the matrix is
// read in the order of its memory, four of its rows or columns at a time.

#include <cstdint>

#include "base/half.h"
#include "base/prefetch.h"
#include "kernels/gemm/kernels.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

/// Calls `body(i, rest...)` for each vector of `count` elements, and prefetches the same place in
/// four lines of the matrix from `next` on.
template <class V, class T>
OPSMITH_INLINE void sweep(int64_t count, const std::byte* next, int64_t stride, const auto& body) {
  constexpr int64_t per_line = cache_line / sizeof(T);
  const int64_t step = per_line > V::lanes() ? per_line : V::lanes();
  int64_t i = 0;
  for (; i + step <= count; i += step) {
    for (int64_t line = 0; line < 4; ++line)
      __builtin_prefetch(next + line * stride + i * sizeof(T), 0, 2);
    for (int64_t within = 0; within < step; within += V::lanes()) body(i + within);
  }
  simd::for_each_vector<V>(count - i, [&](int64_t within, auto... rest)
                                          OPSMITH_INLINE_LAMBDA { body(i + within, rest...); });
}

// `sums` has room for four columns past the last, where the last is summed again.
template <class V, class T>
void dot_columns(const Block right, const float* left, float* sums) {
  for (int64_t c = 0; c < right.columns; c += 4) {
    const auto column = [&](int64_t j) OPSMITH_INLINE_LAMBDA {
      return reinterpret_cast<const T*>(right.data +
                                        (c + j < right.columns ? c + j : c) * right.column_stride);
    };
    auto s0 = V::splat(0.0F), s1 = s0, s2 = s0, s3 = s0;
    sweep<V, T>(right.rows, right.data + (c + 4) * right.column_stride, right.column_stride,
                [&](int64_t k, auto... rest) OPSMITH_INLINE_LAMBDA {
                  const auto x = V::load(left + k, rest...);
                  s0 = V::fma(V::load(column(0) + k, rest...), x, s0);
                  s1 = V::fma(V::load(column(1) + k, rest...), x, s1);
                  s2 = V::fma(V::load(column(2) + k, rest...), x, s2);
                  s3 = V::fma(V::load(column(3) + k, rest...), x, s3);
                });
    sums[c] = V::sum(s0);
    sums[c + 1] = V::sum(s1);
    sums[c + 2] = V::sum(s2);
    sums[c + 3] = V::sum(s3);
  }
}

template <class V, class T>
void add_rows(const Block right, const float* left, float* sums) {
  const auto add = [&](int64_t k, auto rows) OPSMITH_INLINE_LAMBDA {
    sweep<V, T>(
        right.columns, right.data + (k + 8) * right.row_stride, right.row_stride,
        [&](int64_t c, auto... rest) OPSMITH_INLINE_LAMBDA {
          auto sum = V::load(sums + c);
          for (int64_t j = k; j < k + rows; ++j) {
            sum = V::fma(
                V::load(reinterpret_cast<const T*>(right.data + j * right.row_stride) + c, rest...),
                V::splat(left[j]), sum);
          }
          V::store(sums + c, sum);
        });
  };
  int64_t k = 0;
  for (; k + 4 <= right.rows; k += 4) add(k, simd::Constant<4>{});
  for (; k < right.rows; ++k) add(k, simd::Constant<1>{});
}

template <class V>
void multiply_strided_row(const Block& right, bool by_columns, const float* left, float* sums) {
  with_float_type(right.dtype, [&]<class T>(T) {
    (by_columns ? dot_columns<V, T> : add_rows<V, T>)(right, left, sums);
  });
}

}  // namespace opsmith::OPSMITH_TARGET
