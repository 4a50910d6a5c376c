// Each kernel is named by its inputs' DType and its tile.

#include "gpu/dialect.h"

#include "gpu/gemm/numbers.h"
#include "gpu/gemm/tile.h"

#define OPSMITH_PRODUCT(name, Number, tile)                                          \
  OPSMITH_KERNEL_OF_OCCUPANCY((sizeof(Number::Value) > 8 ? 1 : 2), name, Multiply) { \
    multiply<Number, tile>(arguments);                                               \
  }

namespace opsmith::gpu {

OPSMITH_PRODUCT(float32_small, Floats<float>, small_tile)
OPSMITH_PRODUCT(float32_large, Floats<float>, large_tile)
OPSMITH_PRODUCT(float16_small, Floats<Float16>, small_tile)
OPSMITH_PRODUCT(float16_large, Floats<Float16>, large_tile)
OPSMITH_PRODUCT(bfloat16_small, Floats<BFloat16>, small_tile)
OPSMITH_PRODUCT(bfloat16_large, Floats<BFloat16>, large_tile)
OPSMITH_PRODUCT(int8_small, Bytes, small_tile)
OPSMITH_PRODUCT(int8_large, Bytes, large_tile)
OPSMITH_PRODUCT(int32_small, ByteQuads, small_tile)
OPSMITH_PRODUCT(int32_large, ByteQuads, large_tile)
OPSMITH_PRODUCT(float64_small, Doubles, small_tile)
OPSMITH_PRODUCT(complex64_small, Complex<float>, small_tile)
OPSMITH_PRODUCT(complex128_small, Complex<double>, small_tile)

}  // namespace opsmith::gpu
