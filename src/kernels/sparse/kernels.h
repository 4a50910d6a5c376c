#pragma once

#include <cstdint>

#include "kernels/dispatch.h"

namespace opsmith {

/// The wrapping sum of some integers, and all their bits ORed, which bounds each of them.
struct Totals {
  uint64_t sum;
  uint64_t bits;
};

struct SparseKernels {
  Totals (*totals32)(const int32_t* values, int64_t count);
  /// out[i] = carry + values[0] + ... + values[i], wrapping.
  void (*scan32)(const int32_t* values, int64_t count, int32_t carry, int32_t* out);
};

OPSMITH_DISPATCH(SparseKernels, sparse_kernels)

}  // namespace opsmith
