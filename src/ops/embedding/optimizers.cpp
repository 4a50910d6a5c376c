#include "ops/embedding/optimizers.h"

#include <algorithm>
#include <string>

#include "kernels/embedding/optimizers/table.h"

namespace opsmith::ops::embedding {

std::span<const KnownOptimizer> all_optimizers() {
#define OPSMITH_KNOWN_OPTIMIZER(name, Rule) {OptimizerKind::name, Rule::traits},
  static constexpr KnownOptimizer known[] = {OPSMITH_FOR_EACH_OPTIMIZER(OPSMITH_KNOWN_OPTIMIZER)};
  return known;
}

const OptimizerTraits& traits_of(OptimizerKind kind) {
  const auto found = std::ranges::find(all_optimizers(), kind, &KnownOptimizer::kind);
  Check("opsmith").that(found != all_optimizers().end(), "there is no optimizer number {}",
                        static_cast<int>(kind));
  return found->traits;
}

OptimizerKind optimizer_named(const Check& check, std::string_view name) {
  for (const auto& [kind, traits] : all_optimizers()) {
    if (traits.name == name) return kind;
  }
  std::string names;
  for (const auto& [kind, traits] : all_optimizers())
    names += format_text(names.empty() ? "'{}'" : ", '{}'", traits.name);
  check.fail("optimizer must be one of {}, got '{}'", names, name);
}

}  // namespace opsmith::ops::embedding
