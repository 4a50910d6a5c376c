#include "ops/formats/grid_search.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>

#include "base/arithmetic.h"
#include "base/half.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

using GridList = std::array<Grid, grid_count>;

/// Grids that are a little wider or narrower than the plain one, which comes first.
GridList grids_around(const Grid& plain, const WeightGroup& group, bool has_offsets) {
  // The extremes of a long group lie further out in its tails, so it pays to clip more of them.
  const auto length_bits = static_cast<float>(std::bit_width(static_cast<uint64_t>(group.count)));
  const float reach = std::max(1.0F, length_bits / 2 - 2);
  GridList grids;
  if (has_offsets) {
    const auto [least, greatest] = std::ranges::minmax(std::span(group.values, group.count));
    const float half_range = std::max(greatest, 0.0F) / 2 - std::min(least, 0.0F) / 2;
    // These say how many steps past each end of the grid the extreme value lies.
    constexpr std::array<float, 4> overhangs{0, -0.5F, 0.5F, 1};
    for (int i = 1; i < grid_count; ++i) {
      const float below = reach * overhangs[i / 4];
      const float above = reach * overhangs[i % 4];
      const float steps = group.highest_code - group.lowest_code + below + above;
      const float scale = half_range / (steps / 2);
      grids[i] = {scale, std::min(least, 0.0F) / scale + below - group.lowest_code};
    }
  } else {
    const float steps = (group.highest_code - group.lowest_code) / 2;
    for (int i = 1; i < grid_count; ++i)
      grids[i] = {plain.scale * (steps / (steps + reach * (static_cast<float>(i) - 5.5F) / 6)), 0};
  }
  grids[0] = plain;
  return grids;
}

GridErrors errors_of(const FormatKernels& kernels, const WeightGroup& group, const GridList& list) {
  Grids grids;
  for (int i = 0; i < grid_count; ++i) {
    grids.inverse_scale[i] = 1 / list[i].scale;
    grids.offset[i] = list[i].offset;
  }
  GridErrors errors;
  kernels.measure_grids(group, grids, errors);
  return errors;
}

enum class Offsets : uint8_t { none, whole, any };

/// Moves each grid to where, by least squares, it best fits the codes that it gave.
template <class Stored>
void refit(GridList& grids, const GridErrors& errors, const WeightGroup& group, Offsets offsets) {
  const auto stored = [](float value) { return to_float(from_float<Stored>(value)); };
  const float total = std::accumulate(group.importance, group.importance + group.count, 0.0F);
  for (int i = 0; i < grid_count; ++i) {
    Grid& grid = grids[i];
    const float code = errors.code_sum[i] / total;
    const float miss = errors.miss_sum[i] / total;
    const float variance = errors.code_squares[i] / total - code * code;
    const float covariance = errors.products[i] / total - code * miss;
    // In steps of the old grid, the weights' mean is `mean`, and the new step is `stretch`.
    const float mean = code + grid.offset + miss;
    const float stretch = variance > 0 ? 1 + covariance / variance : 1;
    if (offsets == Offsets::any) {
      const float scale = stored(grid.scale * stretch);
      grid = {scale, stored(mean * (grid.scale / scale) - code)};
    } else {
      const float offset = offsets == Offsets::none
                               ? 0
                               : stored(std::clamp(std::rint(mean / stretch - code),
                                                   -group.highest_code, -group.lowest_code));
      const float centre = code + offset;
      const float fitted = (variance + covariance + mean * centre) / (variance + centre * centre);
      grid = {stored(grid.scale * fitted), offset};
    }
  }
}

}  // namespace

// A transformer learns small or steady weights for an input that is large, so the inverse of a
// column's variance stands in for the mean square of its input, with no sample of that input. On
// GPT-2 and SmolLM2 it beat both equal importance and importance by each weight's magnitude.
std::vector<float> inverse_variances(const Context& context, const Rows& weights) {
  constexpr int64_t strip = 256;
  const auto rows = static_cast<double>(weights.count);
  std::vector<double> variances(weights.width);
  const auto measure_strip = [&](int64_t first) {
    const int64_t count = std::min(strip, weights.width - first);
    std::array<float, strip> row;
    std::array<double, strip> sums{};
    std::array<double, strip> squares{};
    for (int64_t r = 0; r < weights.count; ++r) {
      format_kernels(context.isa())
          .convert(weights.at(r) + first * size_of(weights.dtype), weights.dtype, count, row.data(),
                   DType::float32);
      for (int64_t c = 0; c < count; ++c) {
        sums[c] += row[c];
        squares[c] += double{row[c]} * row[c];
      }
    }
    for (int64_t c = 0; c < count; ++c)
      variances[first + c] = std::max((squares[c] - sums[c] * sums[c] / rows) / rows, 0.0);
  };
  for_each_range(context, divide_up(weights.width, strip), 4 * strip * weights.count,
                 [&](int64_t first, int64_t last) {
                   for (int64_t s = first; s < last; ++s) measure_strip(s * strip);
                 });
  // The floor keeps a dead column from outweighing all others, and is higher where few rows make
  // the variances noisy.
  const double floor = std::accumulate(variances.begin(), variances.end(), 0.0) /
                       static_cast<double>(weights.width) * (1e-4 + 8 / rows);
  std::vector<float> importance(weights.width, 1);
  if (std::isnormal(floor)) {
    std::ranges::transform(variances, importance.begin(), [=](double variance) {
      return static_cast<float>(floor / (floor + variance));
    });
  }
  return importance;
}

Grid best_grid(const FormatKernels& kernels, const WeightGroup& group, const Grid& plain,
               bool has_offsets, DType stored) {
  // The inverse of a smaller scale could overflow.
  const auto usable = [](const Grid& grid) {
    return std::isnormal(grid.scale * 0x1p-8F) && std::isfinite(grid.offset);
  };
  const auto measured = [&](GridList& grids) {
    std::ranges::replace_if(grids, std::not_fn(usable), plain);
    return errors_of(kernels, group, grids);
  };
  if (!usable(plain)) return plain;
  const bool holds_zero = std::count(group.values, group.values + group.count, 0.0F) > 0;
  const Offsets offsets = !has_offsets ? Offsets::none : holds_zero ? Offsets::whole : Offsets::any;

  GridList grids = grids_around(plain, group, has_offsets);
  GridErrors errors = measured(grids);
  Grid best = plain;
  float least = errors.miss_squares[0];
  with_float_type(stored,
                  [&]<class Stored>(Stored) { refit<Stored>(grids, errors, group, offsets); });
  errors = measured(grids);
  for (int i = 0; i < grid_count; ++i) {
    const float step = grids[i].scale / plain.scale;
    if (const float error = errors.miss_squares[i] * step * step; error < least) {
      least = error;
      best = grids[i];
    }
  }
  return best;
}

}  // namespace opsmith
