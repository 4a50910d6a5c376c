#pragma once

// Arguments that the operators on fixed tables and on dynamic ones share.

#include <limits>
#include <vector>

#include "bridge.h"
#include "lookup_arguments.h"
#include "ops/embedding/optimizers.h"
#include "opsmith/embedding.h"

namespace opsmith::bindings {

inline EmbeddingOptions parse_options(const Check& check, std::string_view pooling,
                                      const Ints& feature_tables, std::string_view bounds_check,
                                      const OptionalTensor& global_decay) {
  EmbeddingOptions options{.pooling = parse_pooling(check, pooling),
                           .feature_tables = feature_tables,
                           .bounds_check = parse_bounds_check(check, bounds_check)};
  if (const ConstView decay = view_of(global_decay); decay.present()) {
    check.output("global_decay", decay, DType::float64, {3});
    const auto* values = decay.as<double>();
    options.global_decay = {values[0], values[1], static_cast<int64_t>(values[2])};
  }
  return options;
}

inline double limit_of(std::optional<double> max_gradient) {
  return max_gradient.value_or(std::numeric_limits<double>::infinity());
}

inline std::vector<BatchGradient> zip_batches(const Check& check, const Tensors& gradients,
                                              const Tensors& indices, const Tensors& offsets,
                                              const std::vector<OptionalTensor>& per_sample_weights,
                                              const std::vector<OptionalTensor>& batch_sizes) {
  for (const size_t count :
       {indices.size(), offsets.size(), per_sample_weights.size(), batch_sizes.size()}) {
    check.that(count == gradients.size(),
               "each of the {} gradients needs its indices, offsets, per_sample_weights and "
               "batch_sizes, but one of those lists has {} entries",
               gradients.size(), count);
  }
  std::vector<BatchGradient> batches;
  batches.reserve(gradients.size());
  for (size_t i = 0; i < gradients.size(); ++i) {
    const ConstView sizes = view_of(batch_sizes[i]);
    if (sizes.present()) check.output("batch_sizes", sizes, DType::int64, {sizes.elements()});
    batches.push_back({{view_of(indices[i]), view_of(offsets[i]), view_of(per_sample_weights[i]),
                        std::span(sizes.as<int64_t>(), sizes.elements())},
                       view_of(gradients[i])});
  }
  return batches;
}

/// For the step after the `step` that have been taken.
inline EmbeddingOptimizer parse_optimizer(const Check& check, const Tensor& step,
                                          const std::string& optimizer, const Tensor& learning_rate,
                                          double eps, double beta1, double beta2,
                                          double weight_decay, const std::string& weight_decay_mode,
                                          double max_norm, bool rowwise_bias_correction,
                                          std::optional<double> max_gradient, double eta, double l1,
                                          const OptionalTensor& rounding_seed) {
  return {
      .kind = ops::embedding::optimizer_named(check, optimizer),
      .learning_rate = scalar_of<double>(check, "learning_rate", learning_rate),
      .eps = eps,
      .beta1 = beta1,
      .beta2 = beta2,
      .weight_decay = weight_decay,
      .weight_decay_mode = choose<WeightDecayMode>(check, "weight_decay_mode", weight_decay_mode,
                                                   {{"none", WeightDecayMode::none},
                                                    {"l2", WeightDecayMode::l2},
                                                    {"decoupled", WeightDecayMode::decoupled}}),
      .max_norm = max_norm,
      .rowwise_bias_correction = rowwise_bias_correction,
      .max_gradient = limit_of(max_gradient),
      .stochastic_rounding = rounding_seed.has_value(),
      .seed = static_cast<uint64_t>(
          rounding_seed ? scalar_of<int64_t>(check, "rounding_seed", *rounding_seed) : 0),
      .step = scalar_of<int64_t>(check, "step", step) + 1,
      .eta = eta,
      .l1 = l1};
}

}  // namespace opsmith::bindings
