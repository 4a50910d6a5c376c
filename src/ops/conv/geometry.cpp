#include "ops/conv/geometry.h"

#include <algorithm>
#include <numeric>

#include "base/arithmetic.h"

namespace opsmith {
namespace ops::conv {
namespace {

constexpr int64_t largest_setting = 65536;

void check_pair(const Check& check, std::string_view name, const std::array<int64_t, 2>& pair,
                int64_t least) {
  check.that(std::min(pair[0], pair[1]) >= least && std::max(pair[0], pair[1]) <= largest_setting,
             "{} must be from {} to {}, got [{}, {}]", name, least, largest_setting, pair[0],
             pair[1]);
}

void check_image_and_window(const Check& check, const Dims& x, const Window& window) {
  check.that(x.rank() == 4, "x must be 4-dimensional, got shape {}", x);
  check_window(check, window);
  check.that(x[1] > 0 && x[2] > 0, "an image must have pixels, got {} x {}", x[1], x[2]);
}

int64_t extent_of(const Window& window, int axis) {
  return (window.size[axis] - 1) * window.dilation[axis] + 1;
}

/// How far the window can slide, if it may overhang the padding by `slack`.
int64_t travel(const Check& check, const Dims& x, const Window& window, int axis,
               int64_t slack = 0) {
  const int64_t padded = x[axis + 1] + window.padding_before[axis] + window.padding_after[axis];
  check.that(extent_of(window, axis) <= padded + slack,
             "the window's {} of {} is larger than the padded image's {}",
             axis == 0 ? "height" : "width", extent_of(window, axis), padded);
  return padded + slack - extent_of(window, axis);
}

}  // namespace

void check_window(const Check& check, const Window& window) {
  check_pair(check, "the window's size", window.size, 1);
  check_pair(check, "stride", window.stride, 1);
  check_pair(check, "dilation", window.dilation, 1);
  check_pair(check, "padding", window.padding_before, 0);
  check_pair(check, "padding", window.padding_after, 0);
}

std::vector<Axis> split_by_taps_inside(const Axis& axis) {
  std::vector<Axis> runs;
  for (int64_t first = 0, end = 0; first < axis.outputs; first = end) {
    // The run ends where its last tap leaves the image, or the one before its first enters.
    const Interval taps = axis.taps_inside(first);
    end = axis.outputs;
    if (taps.first > 0) end = std::min(end, axis.outputs_inside(taps.first - 1).first);
    if (!taps.empty()) end = std::min(end, axis.outputs_inside(taps.end - 1).end);
    end = std::max(end, first + 1);
    Axis run = axis;
    run.outputs = end - first;
    run.padding -= first * axis.stride + taps.first * axis.dilation;
    run.taps = taps.end - taps.first;
    run.first_output += first * axis.output_step;
    run.first_tap += taps.first * axis.tap_step;
    runs.push_back(run);
  }
  return runs;
}

Axis axis_of(const Window& window, int axis, int64_t inputs, int64_t outputs) {
  return {inputs,
          outputs,
          window.stride[axis],
          window.dilation[axis],
          window.padding_before[axis],
          window.size[axis]};
}

std::vector<Axis> phases_of(const Convolution& convolution, int axis, int64_t inputs,
                            int64_t outputs) {
  const Axis whole = axis_of(convolution.window, axis, inputs, outputs);
  if (!convolution.transposed) return {whole};
  const int64_t common = std::gcd(whole.stride, whole.dilation);
  const int64_t period = whole.stride / common;
  std::vector<Axis> phases;
  for (int64_t phase = 0; phase < std::min(whole.stride, outputs); ++phase) {
    // The last tap that reaches these outputs reads the earliest input.
    const auto reach = [&](int64_t tap) { return tap * whole.dilation - whole.padding - phase; };
    int64_t last = whole.taps - 1;
    while (last >= 0 && reach(last) % whole.stride != 0) --last;
    phases.push_back({.inputs = inputs,
                      .outputs = divide_up(outputs - phase, whole.stride),
                      .dilation = whole.dilation / common,
                      .padding = last < 0 ? 0 : reach(last) / whole.stride,
                      .taps = last < 0 ? 0 : last / period + 1,
                      .first_output = phase,
                      .output_step = whole.stride,
                      .first_tap = std::max<int64_t>(last, 0),
                      .tap_step = -period});
  }
  return phases;
}

Dims checked_shape(const Check& check, const Dims& x, int64_t out_channels,
                   const Convolution& convolution) {
  const Window& window = convolution.window;
  check_image_and_window(check, x, window);
  check_pair(check, "output_padding", convolution.output_padding, 0);
  check.that(convolution.transposed || convolution.output_padding == std::array<int64_t, 2>{},
             "only a transposed convolution takes output_padding");
  const int64_t groups = convolution.groups;
  check.that(groups >= 1 && x[3] >= groups && out_channels >= groups && x[3] % groups == 0 &&
                 out_channels % groups == 0,
             "{} groups cannot share {} input and {} output channels", groups, x[3], out_channels);
  Dims shape{x[0], 0, 0, out_channels};
  for (int axis = 0; axis < 2; ++axis) {
    if (!convolution.transposed) {
      shape[axis + 1] = travel(check, x, window, axis) / window.stride[axis] + 1;
      continue;
    }
    const int64_t whole = (x[axis + 1] - 1) * window.stride[axis] + extent_of(window, axis) +
                          convolution.output_padding[axis];
    shape[axis + 1] = whole - window.padding_before[axis] - window.padding_after[axis];
    check.that(shape[axis + 1] > 0, "the padding crops all {} pixels of the output", whole);
  }
  return shape;
}

Dims checked_shape(const Check& check, const Dims& x, const PoolOptions& pooling) {
  const Window& window = pooling.window;
  check_image_and_window(check, x, window);
  Dims shape = x;
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t padding = std::max(window.padding_before[axis], window.padding_after[axis]);
    check.that(padding < extent_of(window, axis), "padding of {} would fill a window of {}",
               padding, extent_of(window, axis));
    const int64_t stride = window.stride[axis];
    const int64_t reach = travel(check, x, window, axis, pooling.ceil_mode ? stride - 1 : 0);
    shape[axis + 1] = std::min(reach, x[axis + 1] + window.padding_before[axis] - 1) / stride + 1;
  }
  return shape;
}

}  // namespace ops::conv

Dims convolution_shape(const Dims& x, int64_t out_channels, const Convolution& convolution) {
  return ops::conv::checked_shape(Check("convolve"), x, out_channels, convolution);
}

Dims pooling_shape(const Dims& x, const PoolOptions& pooling) {
  return ops::conv::checked_shape(Check("pool"), x, pooling);
}

}  // namespace opsmith
