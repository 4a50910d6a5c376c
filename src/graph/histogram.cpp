#include "graph/histogram.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace opsmith::graph {
namespace {

Quantization codes_covering(double low, double high) {
  const auto scale = static_cast<float>(high > low ? std::max((high - low) / 255, 1e-30) : 1);
  return {scale, std::clamp<int64_t>(std::lround(-low / scale), 0, 255)};
}

}  // namespace

void Histogram::add(std::span<const float> values) {
  for (const float value : values) {
    finite_ = finite_ && std::isfinite(value);
    low_ = std::min(low_, value);
    high_ = std::max(high_, value);
  }
  const double largest = std::max(-low_, high_);
  if (!finite_ || largest == 0) return;
  if (reach_ == 0) reach_ = std::exp2(std::ceil(std::log2(largest)));
  // Doubling the reach joins the bins in pairs, so no count has to be guessed.
  for (; largest >= reach_; reach_ *= 2) {
    const auto old = std::exchange(counts_, {});
    for (int64_t bin = 0; bin < bins; ++bin) counts_[bins / 4 + bin / 2] += old[bin];
  }
  const double half = bins / 2.0, factor = half / reach_;
  for (const float value : values)
    counts_[static_cast<int64_t>(value * factor + half)] += value != 0 ? 1 : 0;
}

double Histogram::squared_error(Quantization codes) const {
  const double step = codes.scale, least = -static_cast<double>(codes.zero_point) * step;
  double total = 0;
  for (int64_t bin = 0; bin < bins; ++bin) {
    const double centre =
        std::clamp<double>(((static_cast<double>(bin) + 0.5) * 2 / bins - 1) * reach_, low_, high_);
    const double clipped = centre - std::clamp(centre, least, least + 255 * step);
    total += static_cast<double>(counts_[bin]) * std::max(clipped * clipped, step * step / 12);
  }
  return total;
}

// A range may shrink to a quarter of the extremes, which trades rare clipping for finer steps.
std::optional<Quantization> Histogram::best_codes() const {
  if (!finite_) return {};
  Quantization best = codes_covering(low_, high_);
  for (int twentieths = 19; twentieths >= 5; --twentieths) {
    const Quantization codes = codes_covering(low_ / 20.0 * twentieths, high_ / 20.0 * twentieths);
    if (squared_error(codes) < squared_error(best)) best = codes;
  }
  return best;
}

}  // namespace opsmith::graph
