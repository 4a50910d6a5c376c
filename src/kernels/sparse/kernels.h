#pragma once

#include <cstddef>
#include <cstdint>

#include "base/rows.h"
#include "kernels/dispatch.h"

namespace opsmith {

/// The wrapping sum of some integers, and all their bits ORed, which bounds each of them.
struct Totals {
  uint64_t sum;
  uint64_t bits;
};

/// `out` = `a` * `b`, or `a` + `b` + `c`, over contiguous elements. A null `b` stands for zeros,
/// and a null `c` is left out. `out` may be `a`.
struct Combination {
  const std::byte* a;
  const std::byte* b;
  const std::byte* c;
  std::byte* out;
  int64_t count;
  bool multiplies;
};

/// `out` [rows, columns] = `a` [rows, depth] times `b` [depth, columns]. Strides are in elements,
/// and the rows of `b` and `out` are contiguous.
struct SmallProduct {
  const std::byte* a;
  int64_t a_row_stride;
  int64_t a_depth_stride;
  const std::byte* b;
  int64_t b_stride;
  std::byte* out;
  int64_t out_stride;
  int64_t rows;
  int64_t depth;
  int64_t columns;
};

struct SparseKernels {
  Totals (*totals32)(const int32_t* values, int64_t count);
  /// out[i] = carry + values[0] + ... + values[i], wrapping.
  void (*scan32)(const int32_t* values, int64_t count, int32_t carry, int32_t* out);

  // All the arrays of these have one type: float32, float16 or bfloat16.
  void (*combine)(DType dtype, const Combination& task);
  void (*multiply_small)(DType dtype, const SmallProduct& task);
  /// Writes each row's product with `vector`.
  void (*dot_rows)(const Rows& rows, const std::byte* vector, std::byte* out);
  /// The softmax of each column of rows that have no gaps. With a `gradient`, `values` are that
  /// result, and `out` gets the gradient of its input.
  void (*column_softmax)(const Rows& values, const std::byte* gradient, std::byte* out);
};

OPSMITH_DISPATCH(SparseKernels, sparse_kernels)

}  // namespace opsmith
