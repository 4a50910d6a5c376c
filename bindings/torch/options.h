#pragma once

// The arguments that layers and elementwise operators share: quantizations, clamps, activations,
// images and windows.

#include <cmath>
#include <limits>

#include "base/loop_nest.h"
#include "bridge.h"
#include "opsmith/conv.h"
#include "opsmith/elementwise.h"

namespace opsmith::bindings {

using OptionalFloats = std::optional<std::vector<double>>;
using OptionalName = std::optional<std::string>;

/// A scale and a zero point for each operand in turn, with the output last. Floats need none.
class Quantizations {
 public:
  Quantizations(const Check& check, const OptionalFloats& given, size_t operands) : given_(given) {
    if (!given) return;
    check.that(
        given->size() == 2 * operands,
        "quantization must hold a scale and a zero point for each of {} operands, got {} numbers",
        operands, given->size());
    for (size_t i = 1; i < given->size(); i += 2) {
      const double zero_point = (*given)[i];
      check.that(std::abs(zero_point) < 1e9 && zero_point == std::trunc(zero_point),
                 "a zero point must be a small whole number, got {}", zero_point);
    }
  }

  Quantization operator[](size_t operand) const {
    if (!given_) return {};
    return {static_cast<float>((*given_)[2 * operand]),
            static_cast<int64_t>((*given_)[2 * operand + 1])};
  }

 private:
  const OptionalFloats& given_;
};

inline Clamp clamp_of(std::optional<double> min, std::optional<double> max) {
  constexpr double unbounded = std::numeric_limits<double>::infinity();
  return {static_cast<float>(min.value_or(-unbounded)),
          static_cast<float>(max.value_or(unbounded))};
}

inline Activation activation_named(const OptionalName& name) {
  return name ? parse_activation(*name) : Activation::none;
}

/// PyTorch's [batch, channels, height, width] as the core's [batch, height, width, channels].
template <class Void>
BasicView<Void> image_of(const Check& check, std::string_view name, const BasicView<Void>& view) {
  if (view.present()) check.rank(name, view, 4);
  return permuted(view, {0, 2, 3, 1});
}

/// Takes the core's shape.
inline Tensor new_image(const Dims& shape, const Tensor& like, bool channels_last,
                        std::optional<ScalarType> dtype = {}) {
  const Dims ours{shape[0], shape[3], shape[1], shape[2]};
  return new_tensor(ours, channels_last ? Dims{0, 2, 3, 1} : Dims{0, 1, 2, 3}, like, dtype);
}

/// Takes the core's view. If both layouts describe it, it counts as channels first.
inline bool is_channels_last(const ConstView& image) {
  return image.stride(3) == 1 && !permuted(image, {0, 3, 1, 2}).contiguous();
}

/// Size, stride, dilation, padding before and padding after, each for height and then width.
inline Window window_of(const Check& check, const Ints& w) {
  check.that(w.size() == 10, "window must have 10 entries, got {}", w.size());
  return {{w[0], w[1]}, {w[2], w[3]}, {w[4], w[5]}, {w[6], w[7]}, {w[8], w[9]}};
}

}  // namespace opsmith::bindings
