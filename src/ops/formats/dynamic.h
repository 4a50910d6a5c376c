#pragma once

// Quantizing activations to int8 by their own range, as XNNPACK does.

#include <algorithm>
#include <cmath>

#include "base/half.h"
#include "kernels/formats/kernels.h"

namespace opsmith {

/// For values of this type in [low, high], which holds zero, as `widen_range` gives it.
inline DynamicQuantization quantization_for(float low, float high, DType dtype) {
  if (std::isnan(low)) return {low, 0, 0};
  // The range is halved, so that it cannot overflow, and bounded, so that neither can its inverse.
  const float ratio = std::min(low == high ? 1 : 127.5F / (high / 2 - low / 2), 0x1p126F);
  // The zero point comes from one end of the range. The end is picked by an index, because it
  // changes at random from row to row, and a branch would often be mispredicted.
  const float from_ends[] = {127 - high * ratio, -128 - low * ratio};
  const float zero = from_ends[(-128 + low * ratio) + (127 + high * ratio) > 0 ? 1 : 0];
  const float scale = 1 / ratio;
  // XNNPACK multiplies float16 rows by a float16 factor, which is kept here wherever there is one.
  const bool narrow = dtype == DType::float16 && ratio <= 65504;
  return {scale, static_cast<int32_t>(std::rint(std::clamp(zero, -128.0F, 127.0F))),
          narrow ? to_float(from_float<Float16>(ratio)) : 1 / scale};
}

/// Calls `use(r, its quantization)` for each of some rows, which lie `stride` bytes apart.
inline void measure_rows(const FormatKernels& kernels, const std::byte* values, int64_t stride,
                         DType dtype, int64_t rows, int64_t width, const auto& use) {
  // A row's factor comes from a chain of reductions and divisions, which for a few hundred values
  // takes as long as encoding them. So rows take each step together, and their chains overlap.
  // They are few enough to stay in the first-level cache until they are used.
  constexpr int64_t most = 8;
  const int64_t together = std::clamp<int64_t>(4096 / (width + 1), 1, most);
  for (int64_t first = 0; first < rows; first += together) {
    const int64_t count = std::min(together, rows - first);
    float lows[most] = {}, highs[most] = {};
    DynamicQuantization chosen[most];
    for (int64_t r = 0; r < count; ++r)
      kernels.widen_range(values + (first + r) * stride, dtype, width, lows[r], highs[r]);
    for (int64_t r = 0; r < count; ++r) chosen[r] = quantization_for(lows[r], highs[r], dtype);
    for (int64_t r = 0; r < count; ++r) use(first + r, chosen[r]);
  }
}

}  // namespace opsmith
