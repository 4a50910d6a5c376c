#pragma once

#include "ops/gemm/left.h"
#include "runtime/planner.h"

namespace opsmith::ops::conv {

struct QuantizedImages {
  Array codes;
  gemm::CodeMeaning meaning;  ///< With a scale and a zero point for each image.
};

/// Adds the phases that quantize each of some contiguous float images by its own range.
QuantizedImages add_quantization(Planner& planner, const Array& x);

}  // namespace opsmith::ops::conv
