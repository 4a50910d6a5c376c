#pragma once

#include <cstdint>

#include "bridge.h"

namespace opsmith::bindings {

/// FBGEMM's numbers for element types.
enum SparseType : uint8_t { fp32, fp16, int8, int4, int2, bf16 };

inline ScalarType float_type_of(const Check& check, int64_t output_dtype) {
  check.that(output_dtype == fp32 || output_dtype == fp16 || output_dtype == bf16,
             "output_dtype must be FP32 (0), FP16 (1) or BF16 (5) here, got {}", output_dtype);
  return output_dtype == fp32   ? ScalarType::Float
         : output_dtype == fp16 ? ScalarType::Half
                                : ScalarType::BFloat16;
}

}  // namespace opsmith::bindings
