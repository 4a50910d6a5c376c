#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/arguments.h"

namespace opsmith::gpu {

/// A batch of matrices. Strides are in elements.
struct Matrices {
  std::byte* data;
  int64_t batch_stride;
  int64_t row_stride;
  int64_t column_stride;
  DType dtype;
  bool conjugate;
};

/// d = alpha * a * transpose(b) + beta * c.
struct Multiply {
  Matrices a;  ///< [m, k]
  Matrices b;  ///< [n, k]
  Matrices c;  ///< Without data if it is not to be read.
  Matrices d;
  int64_t batch;
  int64_t m;
  int64_t n;
  int64_t k;
  double alpha[2];
  double beta[2];
};

/// The sides of the squares of `d` that a block computes. Only sums of four bytes have large ones.
inline constexpr int small_tile = 64;
inline constexpr int large_tile = 128;

}  // namespace opsmith::gpu
