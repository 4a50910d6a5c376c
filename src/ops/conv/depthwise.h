#pragma once

// Convolution with one input and one output channel in each group. Its vectors run along the
// channels, and 8-bit codes are multiplied as int16, two taps at a time. sliding.h has a faster way
// for the commonest filter.

#include <memory>

#include "ops/conv/geometry.h"
#include "ops/gemm/finishing.h"
#include "ops/gemm/left.h"

namespace opsmith::ops::conv {

/// The weights, prepared: for each tap, a word for each channel. A word is a float32, or the int16
/// codes, less their zero point, of a tap and the next in its row. If codes slide, their words are
/// as `SlidingRows` has them.
struct DepthwiseFilter {
  DepthwiseFilter(const gemm::PackedWeights& weights, const Convolution& convolution,
                  bool takes_codes);

  bool integers;
  bool slides;  ///< Whether sliding.h serves it. Floats must also come as float32.
  /// Whether a word has two taps. They must be neighbours in the image too, or its second half is
  /// zero.
  bool paired;
  int64_t words_across;  ///< In each row of the filter.
  int64_t tap_bytes;
  Buffer words;
};

/// `x` and the arrays are contiguous, and the arrays have a row for each pixel.
struct DepthwiseCall {
  Array x;
  gemm::CodeMeaning meaning;
  const float* weight_scales;  ///< For integers.
  Dims out;
  Convolution convolution;
};

void add_depthwise(Planner& planner, const DepthwiseCall& call,
                   std::shared_ptr<const DepthwiseFilter> filter, const gemm::Finishing& finishing,
                   const gemm::LayerArrays& arrays);

/// Contiguous images in which each channel of `x` comes `times` times in a row.
Array repeat_channels(Planner& planner, const Array& x, int64_t times);

}  // namespace opsmith::ops::conv
