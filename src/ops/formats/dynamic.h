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
  const float from_low = -128 - low * ratio;
  const float from_high = 127 - high * ratio;
  const float zero = (-128 + low * ratio) + (127 + high * ratio) > 0 ? from_low : from_high;
  const float scale = 1 / ratio;
  // XNNPACK multiplies float16 rows by a float16 factor, which is kept here wherever there is one.
  const bool narrow = dtype == DType::float16 && ratio <= 65504;
  return {scale, static_cast<int32_t>(std::rint(std::clamp(zero, -128.0F, 127.0F))),
          narrow ? to_float(from_float<Float16>(ratio)) : 1 / scale};
}

inline DynamicQuantization quantize_row(const FormatKernels& kernels, const void* values,
                                        DType dtype, int64_t count, uint8_t flip,
                                        std::byte* codes) {
  float low = 0, high = 0;
  kernels.widen_range(values, dtype, count, low, high);
  const DynamicQuantization quantization = quantization_for(low, high, dtype);
  kernels.encode_bytes(values, dtype, count, quantization, flip, codes);
  return quantization;
}

}  // namespace opsmith
