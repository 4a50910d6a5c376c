#pragma once

#include "base/check.h"
#include "ops/gemm/engine.h"
#include "ops/gemm/packed_weights.h"
#include "opsmith/linear.h"

namespace opsmith::ops::gemm {

/// A linear layer's call. With `pieces`, the result goes to those, and `out` is only checked.
struct Layer {
  void apply_packed(const ConstScaledMatrix& x, const ConstView& packed_weights) const;
  void apply_packed(const ConstScaledMatrix& x, PackedWeights weights) const;
  void apply_unpacked(const ConstView& x, const ConstView& weights) const;

  const Check& check;
  const Context& context;
  const View& out;
  const LinearOptions& options;
  Pieces* pieces = nullptr;
};

}  // namespace opsmith::ops::gemm
