#pragma once

// Packing keys and values for the microkernel of the matrix products.

#include <algorithm>
#include <cstdint>

#include "base/arithmetic.h"
#include "kernels/gemm/kernels.h"

namespace opsmith::ops::attention {

/// A right operand as the microkernel reads it: `steps` rows of `columns`, a panel at a time.
struct Panels {
  float* data;
  int64_t steps;
  int64_t columns;
};

inline Block transposed(const Block& block) {
  return {block.data,          block.columns,    block.rows,
          block.column_stride, block.row_stride, block.dtype};
}

/// The last panel has zeros up to a whole vector.
inline Panels pack_panels(const FloatKernels& kernels, const Block& block, float* to) {
  const Microkernel& kernel = kernels.float32;
  for (int64_t first = 0; first < block.columns; first += kernel.columns) {
    Block panel = block;
    panel.data += first * block.column_stride;
    panel.columns = std::min(kernel.columns, block.columns - first);
    kernels.copy_block(panel, reinterpret_cast<std::byte*>(to + first * block.rows),
                       4 * kernel.columns, round_up(panel.columns, kernel.lanes));
  }
  return {to, block.rows, block.columns};
}

}  // namespace opsmith::ops::attention
