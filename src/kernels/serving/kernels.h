#pragma once

#include "kernels/embedding/kernels.h"
#include "opsmith/quantize.h"

namespace opsmith {

struct ServingKernels {
  /// `EmbeddingKernels::pool` for integer and fp8 rows whose codes fill whole bytes.
  void (*pool)(const Rows& table, const RowType& type, const Bags& bags, const Rows& out);
};

OPSMITH_DISPATCH_FILE(ServingKernels, serving_kernels, serving_kernels)

}  // namespace opsmith
