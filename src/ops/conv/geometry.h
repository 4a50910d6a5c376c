#pragma once

#include <cstdint>
#include <vector>

#include "base/check.h"
#include "opsmith/conv.h"

namespace opsmith::ops::conv {

/// One axis of an ordinary convolution: output o has taps at o * stride + t * dilation - padding.
/// A transposed convolution is one of these for each remainder of the output by its stride.
struct Axis {
  int64_t inputs;
  int64_t outputs;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t padding = 0;  ///< It may be negative.
  int64_t taps = 1;
  /// Where its outputs lie in the image, and its taps in the filter.
  int64_t first_output = 0;
  int64_t output_step = 1;
  int64_t first_tap = 0;
  int64_t tap_step = 1;

  int64_t start(int64_t output) const { return output * stride - padding; }
  /// How many inputs lie from the first to the last that so many outputs read.
  int64_t span(int64_t count) const { return (count - 1) * stride + (taps - 1) * dilation + 1; }
  bool stays_inside() const { return padding <= 0 && start(0) + span(outputs) <= inputs; }
};

/// `axis` is 0 for the height and 1 for the width.
Axis axis_of(const Window& window, int axis, int64_t inputs, int64_t outputs);
std::vector<Axis> phases_of(const Convolution& convolution, int axis, int64_t inputs,
                            int64_t outputs);

Dims checked_shape(const Check& check, const Dims& x, int64_t out_channels,
                   const Convolution& convolution);
Dims checked_shape(const Check& check, const Dims& x, const PoolOptions& pooling);

}  // namespace opsmith::ops::conv
