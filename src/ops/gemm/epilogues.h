#pragma once

// A layer's options, checked, as the epilogue of its product.

#include <vector>

#include "ops/common/contiguous.h"
#include "ops/formats/float_vector.h"
#include "ops/gemm/packed_weights.h"

namespace opsmith::ops::gemm {

class LinearEpilogue : public Epilogue {
 public:
  LinearEpilogue(const Check& check, const Context& context, const Dims& shape, const View& output,
                 const LinearOptions& options, bool integer_sums);

 private:
  Contiguous residual_;
  Contiguous integer_bias_;
  std::vector<FloatVector> vectors_;
};

/// Checks that int32 holds a product with these weights, whatever the input's zero point.
void check_exact_in_int32(const Check& check, const PackedWeights& weights);

/// From 8 bits to 8 bits. The input's zero point is left to the product.
class StaticEpilogue : public Epilogue {
 public:
  StaticEpilogue(const Check& check, const Context& context, DType input,
                 const PackedWeights& weights, const ConstView& given_bias, const View& output,
                 const StaticQuantization& quantization);

 private:
  std::vector<float> scales_;
  std::vector<int32_t> rounded_bias_;
  Contiguous integer_bias_;
};

}  // namespace opsmith::ops::gemm
