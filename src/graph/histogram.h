#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "opsmith/scaled_view.h"

namespace opsmith::graph {

/// The values that calibration has seen in one place, in memory that does not grow with them.
class Histogram {
 public:
  explicit Histogram(bool for_layers) : only_for_layers(for_layers) {}

  void add(std::span<const float> values);
  /// The uint8 codes with the least squared error. There are none if a value was not finite.
  std::optional<Quantization> best_codes() const;

  const bool only_for_layers;

 private:
  static constexpr int64_t bins = 4096;

  double squared_error(Quantization codes) const;

  /// They cover [-reach, reach). Zeros are left out, because every choice has a code for them.
  std::array<int64_t, bins> counts_{};
  double reach_ = 0;
  float low_ = 0, high_ = 0;
  bool finite_ = true;
};

}  // namespace opsmith::graph
