#pragma once

#include <cstdint>
#include <type_traits>

#include "opsmith/view.h"

namespace opsmith {

/// An int8 or uint8 code stands for (code - zero_point) * scale. A value is stored as the code
/// nearest to value * (1 / scale), with ties to even, saturating. NaN becomes the lowest code.
struct Quantization {
  float scale = 1;
  int64_t zero_point = 0;

  bool operator==(const Quantization&) const = default;
};

/// Real numbers: float32, float16 or bfloat16, or 8-bit codes with their quantization.
template <class Void>
struct BasicScaledView : BasicView<Void> {
  BasicScaledView() = default;
  template <class Viewed>
    requires std::is_convertible_v<const Viewed&, BasicView<Void>>
  BasicScaledView(const Viewed& view, Quantization given)
      : BasicView<Void>(view), quantization(given) {}
  template <class Viewed>
    requires std::is_convertible_v<const Viewed&, BasicView<Void>>
  BasicScaledView(const Viewed& view) : BasicView<Void>(view) {
    if constexpr (requires { view.quantization; }) quantization = view.quantization;
  }

  Quantization quantization;
};

using ScaledView = BasicScaledView<void>;
using ConstScaledView = BasicScaledView<const void>;

}  // namespace opsmith
