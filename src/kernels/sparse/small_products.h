#pragma once

// Products of one segment's matrices. A segment often has only a few rows, so nothing is packed:
// the left operand is read an element at a time, and the right one a row at a time, where they are.

#include <utility>

#include "base/half.h"
#include "base/unaligned.h"
#include "kernels/sparse/kernels.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

template <class V, class Element, int rows, int vectors>
OPSMITH_INLINE void multiply_tile(const SmallProduct& task, int64_t row, int64_t column,
                                  auto... rest) {
  const auto* a = reinterpret_cast<const Element*>(task.a) + row * task.a_row_stride;
  const auto* b = reinterpret_cast<const Element*>(task.b) + column;
  auto* out = reinterpret_cast<Element*>(task.out) + row * task.out_stride + column;
  [&]<int... i>(std::integer_sequence<int, i...>) OPSMITH_INLINE_LAMBDA {
    // The sums are a parameter pack because scalable vectors cannot form an array.
    [&](auto... sums) OPSMITH_INLINE_LAMBDA {
      for (int64_t k = 0; k < task.depth; ++k) {
        const auto left = [&](int r) OPSMITH_INLINE_LAMBDA {
          const Element* at = a + r * task.a_row_stride + k * task.a_depth_stride;
          return V::splat(to_float(read_unaligned<Element>(at)));
        };
        const auto right = [&](int v) OPSMITH_INLINE_LAMBDA {
          return V::load(b + k * task.b_stride + v * V::lanes(), rest...);
        };
        ((sums = V::fma(left(i / vectors), right(i % vectors), sums)), ...);
      }
      (V::store(out + i / vectors * task.out_stride + i % vectors * V::lanes(), sums, rest...),
       ...);
    }((void(i), V::splat(0.0F))...);
  }(std::make_integer_sequence<int, rows * vectors>{});
}

template <class V, class Element, int rows, int vectors>
[[gnu::noinline]] void multiply_rows(const SmallProduct task, int64_t row) {
  simd::for_each_vectors<V, vectors>(
      task.columns, [&](int64_t column, auto run, auto... rest) OPSMITH_INLINE_LAMBDA {
        multiply_tile<V, Element, rows, static_cast<int>(run.size())>(task, row, column, rest...);
      });
}

// Every tile has eight sums, which keeps two multiply-add units of four cycles busy.
template <class V>
void multiply_small(DType dtype, const SmallProduct& task) {
  with_float_type(dtype, [&]<class Element>(Element) {
    int64_t row = 0;
    for (; row + 4 <= task.rows; row += 4) multiply_rows<V, Element, 4, 2>(task, row);
    for (; row + 2 <= task.rows; row += 2) multiply_rows<V, Element, 2, 4>(task, row);
    if (row < task.rows) multiply_rows<V, Element, 1, 4>(task, row);
  });
}

template <class V>
void dot_rows(const Rows& rows, const std::byte* vector, std::byte* out) {
  with_float_type(rows.dtype, [&]<class Element>(Element) {
    const auto loader = [](const void* from) OPSMITH_INLINE_LAMBDA {
      return [from](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
        return V::load(static_cast<const Element*>(from) + i, rest...);
      };
    };
    for (int64_t r = 0; r < rows.count; ++r) {
      const float sum = simd::sum_of_products<V>(rows.width, loader(rows.at(r)), loader(vector));
      write_unaligned(out + r * sizeof(Element), from_float<Element>(sum));
    }
  });
}

}  // namespace opsmith::OPSMITH_TARGET
