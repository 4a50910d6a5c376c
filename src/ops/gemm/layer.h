#pragma once

// A linear layer's call, in the steps that sliced layers and the fused all-reduce also use.

#include <memory>
#include <optional>

#include "ops/gemm/finishing.h"
#include "opsmith/linear.h"

namespace opsmith::ops::gemm {

/// A linear layer, prepared.
struct Layer {
  /// `given` is packed weights or, if `may_be_unpacked`, also a plain matrix [n, k]. The layer has
  /// `outputs` of their rows, or by default all, from `first` on.
  Layer(const Check& check, const Context& context, const ConstView& given,
        const LinearOptions& options, Lifetime lifetime, bool may_be_unpacked = false,
        int64_t first = 0, std::optional<int64_t> outputs = {});
  Layer(const Check& check, const Context& context, const ConstView& given, const ConstView& bias,
        const StaticQuantization& quantization);

  std::optional<PackedWeights> packed;
  ConstView unpacked;
  int64_t first_output = 0;
  bool quantize_input = false;
  bool scales_by_block = false;
  std::shared_ptr<const Finishing> finishing;
};

/// The arrays of a call. `out` and the arrays beside it have the rows of `x` from `first_row` on.
struct LayerCall {
  const ConstScaledMatrix& x;
  ConstView out;
  ConstView residual{};
  ConstView row_scales{};
  std::optional<int64_t> first_row{};  ///< Without it, `out` must have as many rows as `x`.
};

/// Checks the call, and adds its phases. A run's inputs are x's codes, the residual, x's scales,
/// x's offsets and the row scales.
void add_layer(Planner& planner, const Layer& layer, const LayerCall& call);

}  // namespace opsmith::ops::gemm
