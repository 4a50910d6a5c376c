#include "simd/target.h"

#include "kernels/conv/kernels.h"
#include "kernels/conv/sliding_window.h"

namespace opsmith::OPSMITH_TARGET {
namespace {

template <class V>
constexpr ConvCodeKernels conv_code_table() {
  if constexpr (simd::has_quads<V>) return {slide_over_codes<V>};
  return {};
}

}  // namespace

constinit const ConvCodeKernels conv_code_kernels_table = conv_code_table<Vector>();

}  // namespace opsmith::OPSMITH_TARGET
