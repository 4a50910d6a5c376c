#pragma once

// One float32 row times a matrix that is not packed, and whose rows are contiguous. Each element is
// needed once, so the matrix is read in the order of its memory, four rows at a time.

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
void multiply_strided_row(const Block& right, const float* left, float* sums) {
  with_float_type(right.dtype, [&]<class T>(T) { add_rows<V, T>(right, left, sums); });
}

}  // namespace opsmith::OPSMITH_TARGET
