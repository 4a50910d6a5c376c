#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/arithmetic.h"
#include "base/check.h"
#include "opsmith/conv.h"

namespace opsmith::ops::conv {

struct Interval {
  int64_t first;
  int64_t end;

  bool empty() const { return first >= end; }
  /// The part of it that lies in `other`. Even an empty part is inside this one.
  Interval within(Interval other) const {
    const int64_t start = std::clamp(other.first, first, end);
    return {start, std::clamp(other.end, start, end)};
  }
};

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
  int64_t tap_in_filter(int64_t tap) const { return first_tap + tap * tap_step; }
  /// The taps of an output that lie in the image.
  Interval taps_inside(int64_t output) const { return steps_inside(start(output), dilation, taps); }
  /// The outputs for which a tap lies in the image.
  Interval outputs_inside(int64_t tap) const {
    return steps_inside(tap * dilation - padding, stride, outputs);
  }

 private:
  /// The i below `count` for which `origin + i * step` is an input.
  Interval steps_inside(int64_t origin, int64_t step, int64_t count) const {
    const auto reaching = [&](int64_t input) {
      return divide_up(std::max<int64_t>(input - origin, 0), step);
    };
    return Interval{0, count}.within({reaching(0), reaching(inputs)});
  }
};

/// `axis` is 0 for the height and 1 for the width.
Axis axis_of(const Window& window, int axis, int64_t inputs, int64_t outputs);
std::vector<Axis> phases_of(const Convolution& convolution, int axis, int64_t inputs,
                            int64_t outputs);
/// Cuts an axis into runs of outputs that have the same taps in the image, and only those taps.
std::vector<Axis> split_by_taps_inside(const Axis& axis);

void check_window(const Check& check, const Window& window);
Dims checked_shape(const Check& check, const Dims& x, int64_t out_channels,
                   const Convolution& convolution);
Dims checked_shape(const Check& check, const Dims& x, const PoolOptions& pooling);

}  // namespace opsmith::ops::conv
