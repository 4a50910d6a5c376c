// Rounding a convolution's filters so that their errors cancel. The idea is that of SQuant (Guo et
// al., 2022). On ResNet-50 it takes a quarter off the error of the logits.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "ops/common/float_rows.h"
#include "ops/formats/scaled_matrix.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

/// One output's weights, in units of its scale.
class FilterRounding {
 public:
  FilterRounding(int64_t taps, int64_t channels)
      : taps_(taps), channels_(channels), codes_(taps * channels), misses_(taps * channels) {}

  /// Returns the scale.
  float round(const float* values, float highest, bool bounds_pairs, int8_t* out) {
    float scale = 0;
    for (size_t k = 0; k < codes_.size(); ++k) {
      scale = std::max(scale, std::abs(values[k]) / highest);
      // Each of two codes may end up nearly a whole step larger than its weight.
      if (bounds_pairs && k % 2 == 1)
        scale = std::max(scale, std::abs(values[k - 1] / 126 + values[k] / 126));
    }
    if (!std::isnormal(scale)) scale = scale == 0 ? 1 : std::numeric_limits<float>::min();
    for (size_t k = 0; k < codes_.size(); ++k) {
      const float exact = std::clamp(values[k] / scale, -highest, highest);
      codes_[k] = std::nearbyint(exact);
      misses_[k] = exact - codes_[k];
    }
    cancel_in_channels();
    cancel_in_row();
    std::ranges::transform(codes_, out, [](float code) { return static_cast<int8_t>(code); });
    return scale;
  }

 private:
  float miss_of_channel(int64_t channel) const {
    float sum = 0;
    for (int64_t tap = 0; tap < taps_; ++tap) sum += misses_[tap * channels_ + channel];
    return sum;
  }

  /// Rounds the channel's tap that misses most in this direction, which is 1 or -1, the other way.
  void move_one(int64_t channel, float direction) {
    int64_t best = channel;
    for (int64_t k = channel; k < taps_ * channels_; k += channels_) {
      if (misses_[k] * direction > misses_[best] * direction) best = k;
    }
    if (misses_[best] * direction <= 0) return;
    codes_[best] += direction;
    misses_[best] -= direction;
  }

  void cancel_in_channels() {
    for (int64_t channel = 0; taps_ > 1 && channel < channels_; ++channel) {
      const float miss = miss_of_channel(channel);
      for (int64_t moves = std::lround(std::abs(miss)); moves > 0; --moves)
        move_one(channel, std::copysign(1.0F, miss));
    }
  }

  void cancel_in_row() {
    const double miss = std::accumulate(misses_.begin(), misses_.end(), 0.0);
    const float direction = miss < 0 ? -1 : 1;
    ranked_.clear();
    for (int64_t channel = 0; channel < channels_; ++channel)
      ranked_.emplace_back(-direction * miss_of_channel(channel), channel);
    const int64_t moves = std::min<int64_t>(std::lround(std::abs(miss)), channels_);
    std::ranges::partial_sort(ranked_, ranked_.begin() + moves);
    for (int64_t i = 0; i < moves; ++i) move_one(ranked_[i].second, direction);
  }

  int64_t taps_, channels_;
  std::vector<float> codes_, misses_;
  std::vector<std::pair<float, int64_t>> ranked_;
};

}  // namespace

bool suits_quantize_filters(const ConstScaledMatrix& out) {
  const MatrixShape shape(Check("quantize_filters"), "out", out);
  return (out.format == NumberFormat::int8 || out.format == NumberFormat::int7) &&
         out.scales.present() && out.scales.dtype() == DType::float32 && !out.offsets.present() &&
         out.zero_point == 0 && shape.block_rows == 1 && shape.column_blocks == 1;
}

void quantize_filters(const Context& context, ConstView values, int64_t taps,
                      const ScaledMatrix& out) {
  const Check check("quantize_filters");
  check.that(suits_quantize_filters(out),
             "out must be int8 or int7, with a float32 scale for each row and nothing else");
  const MatrixShape shape(check, "out", out);
  check.kernel_float("values", values);
  check.shape("values", values, {shape.rows, shape.columns});
  check.that(taps >= 1 && shape.columns % taps == 0, "{} taps cannot share {} weights", taps,
             shape.columns);
  check.that(out.codes.contiguous() && out.scales.contiguous(),
             "the arrays of out must be contiguous");
  const Contiguous input(context, values, 1);
  const FloatRows floats(context.isa(), values.dtype());
  const auto for_each_row = [&](int64_t first, int64_t last, const auto& body) {
    std::vector<float> buffer(shape.columns);
    for (int64_t r = first; r < last; ++r)
      body(r, floats.read(rows_of(input).at(r), shape.columns, buffer.data()));
  };
  for_each_range(context, shape.rows, 8 * shape.columns, [&](int64_t first, int64_t last) {
    for_each_row(first, last, [&](int64_t r, const float* row) {
      check.that(std::all_of(row, row + shape.columns, [](float x) { return std::isfinite(x); }),
                 "row {} of the values has a NaN or an infinity", r);
    });
  });
  const bool bounds_pairs = out.format == NumberFormat::int8 && shape.columns > taps;
  for_each_range(context, shape.rows, 128 * shape.columns, [&](int64_t first, int64_t last) {
    FilterRounding rounding(taps, shape.columns / taps);
    for_each_row(first, last, [&](int64_t r, const float* row) {
      out.scales.as<float>()[r] = rounding.round(row, traits_of(out.format).highest, bounds_pairs,
                                                 rows_of(out.codes).at<int8_t>(r));
    });
  });
}

}  // namespace opsmith
