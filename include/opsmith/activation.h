#pragma once

#include <cstdint>
#include <string_view>

namespace opsmith {

/// What a layer can apply to its float32 sums before it stores them. ReLU and ReLU6 are clamps.
/// docs/elementwise.md gives each one's error.
enum class Activation : uint8_t {
  none,
  gelu,       ///< By the error function.
  gelu_tanh,  ///< By its approximation with tanh.
  silu,
  hardswish,
  sigmoid,
  tanh,
};

std::string_view name_of(Activation activation);
/// Throws unless `name` is one of the enumerators.
Activation parse_activation(std::string_view name);

}  // namespace opsmith
