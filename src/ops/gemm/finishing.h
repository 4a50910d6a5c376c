#pragma once

// A layer's options, checked and prepared, from which its plans get their epilogues.

#include <memory>
#include <optional>
#include <vector>

#include "ops/gemm/epilogue.h"
#include "ops/gemm/packed_weights.h"
#include "opsmith/linear.h"
#include "opsmith/memory.h"
#include "runtime/planner.h"

namespace opsmith::ops::gemm {

/// The arrays of a run that an epilogue reads or writes. The matrices have contiguous rows.
struct LayerArrays {
  Array out;
  Array residual{};
  Array row_scales{};
};

/// What is left to do to a product's sums before they are the layer's own.
struct SumsMeaning {
  bool integers = false;
  bool left_scales = false;               ///< Each left row has a scale.
  const float* weight_scales = nullptr;   ///< Each column has one.
  std::vector<uint32_t> integer_terms{};  ///< If there are any, each column gains its own.
};

/// Whether a prepared layer copies its vectors, or borrows those that it can for a single call.
enum class Lifetime : uint8_t { kept, one_call };

class Finishing : public std::enable_shared_from_this<Finishing> {
 public:
  /// `outputs` is the number of the weights' rows. The options' residual and row scales belong to a
  /// run, and are not looked at. Coded arrays need the weights.
  Finishing(const Check& check, const Context& context, int64_t outputs,
            const LinearOptions& options, Lifetime lifetime,
            const PackedWeights* weights = nullptr);
  /// From 8 bits to 8 bits. The input's zero point is left to the product.
  Finishing(const Check& check, const Context& context, const PackedWeights& weights,
            const ConstView& bias, const StaticQuantization& quantization);

  int64_t outputs() const { return outputs_; }
  /// The columns of `out`: half the outputs, if they are gated.
  int64_t columns() const { return gated_ ? outputs_ / 2 : outputs_; }
  const std::optional<StaticQuantization>& quantization() const { return quantization_; }
  /// Present if the input is plain codes, whose scale is part of the steps.
  std::optional<int32_t> input_zero_point() const;

  /// Checks the types of a call's input and output, and that the options suit its kind of sums.
  void check_types(const Check& check, DType x, const ConstView& out, const ConstView& residual,
                   bool integer_sums) const;

  /// Appends the steps from the sums to the output. The plan keeps this object.
  void append_steps(Planner& planner, SumsMeaning sums, const LayerArrays& arrays,
                    std::vector<PlannedStep>& steps) const;

 private:
  /// Returns contiguous float32 or int32, which lives as long as this object.
  const void* hold(const Check& check, const Context& context, std::string_view name,
                   const ConstView& vector, Lifetime lifetime);
  void prepare_codes(const Check& check, const PackedWeights& weights);
  void append_rounding(Quantization quantization, DType out, std::vector<PlannedStep>& steps) const;
  void append_requantization(DType out, std::vector<PlannedStep>& steps) const;

  int64_t outputs_;
  std::vector<Buffer> buffers_;
  const uint32_t* integer_bias_ = nullptr;
  const void* inner_bias_ = nullptr;
  const void* column_scales_ = nullptr;
  const void* bias_ = nullptr;
  Activation activation_ = Activation::none;
  bool gated_ = false;
  float min_ = LinearOptions{}.min;
  float max_ = LinearOptions{}.max;
  std::optional<StaticQuantization> quantization_;
  CodedArrays coded_;
  /// Where no activation is in the way, the scales and the bias already divide by the output's
  /// scale, and this is that scale. Otherwise it is 1.
  float unit_ = 1;
};

/// Checks that int32 holds a product with these weights, whatever the input's zero point.
void check_exact_in_int32(const Check& check, const PackedWeights& weights);

}  // namespace opsmith::ops::gemm
