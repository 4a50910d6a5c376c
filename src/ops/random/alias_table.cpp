#include "ops/random/alias_table.h"

#include <algorithm>
#include <numeric>

namespace opsmith::ops::random {

AliasTable::AliasTable(std::vector<double> weights, int32_t first)
    : columns_(weights.size()), first_(first) {
  const auto heaviest = static_cast<uint32_t>(std::ranges::max_element(weights) - weights.begin());
  const double largest = weights[heaviest];
  for (double& weight : weights) weight /= largest;  // So that their sum cannot overflow.
  const double mean =
      std::accumulate(weights.begin(), weights.end(), 0.0) / static_cast<double>(weights.size());
  std::vector<uint32_t> light, heavy;
  for (uint32_t i = 0; i < weights.size(); ++i) {
    // Rounding may leave a column without a partner. It then keeps itself, unless it has no weight.
    columns_[i] = {0, weights[i] > 0 ? i : heaviest};
    ((weights[i] /= mean) < 1 ? light : heavy).push_back(i);
  }
  while (!light.empty() && !heavy.empty()) {
    const uint32_t small = light.back(), large = heavy.back();
    columns_[small] = {static_cast<uint64_t>(weights[small] * 0x1p64), large};
    light.pop_back();
    weights[large] = (weights[large] - 1) + weights[small];
    if (weights[large] >= 1) continue;
    light.push_back(large);
    heavy.pop_back();
  }
}

AliasTable AliasTable::poisson(double rate) {
  // Outward from the mode by ratios, which need no function that differs between systems.
  constexpr double negligible = 0x1p-70;
  const auto mode = static_cast<int32_t>(rate);
  std::vector<double> weights{1};
  int32_t first = mode;
  for (; first > 0 && weights.back() > negligible; --first)
    weights.push_back(weights.back() * first / rate);
  std::ranges::reverse(weights);
  for (int32_t k = mode + 1; weights.back() > negligible; ++k)
    weights.push_back(weights.back() * rate / k);
  return {weights, first};
}

}  // namespace opsmith::ops::random
