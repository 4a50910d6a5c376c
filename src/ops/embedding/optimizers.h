#pragma once

#include <optional>
#include <span>

#include "base/check.h"
#include "kernels/embedding/optimizers/rule.h"

namespace opsmith::ops::embedding {

struct KnownOptimizer {
  OptimizerKind kind;
  OptimizerTraits traits;
};

std::span<const KnownOptimizer> all_optimizers();
const OptimizerTraits& traits_of(OptimizerKind kind);
OptimizerKind optimizer_named(const Check& check, std::string_view name);

inline OptimizerStep step_of(const EmbeddingOptimizer& optimizer,
                             const std::optional<GlobalDecay>& decay) {
  return {optimizer, BiasCorrection::at(optimizer, optimizer.step), decay.has_value(),
          decay.value_or(GlobalDecay())};
}

}  // namespace opsmith::ops::embedding
