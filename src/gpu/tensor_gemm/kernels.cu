// Products on NVIDIA's tensor cores. Each kernel is named by its inputs' DType, the major axes of
// `a` and `b`, and its tile's columns.

#include "gpu/dialect.h"

#include "gpu/tensor_gemm/pack.h"
#include "gpu/tensor_gemm/tile.h"

#define OPSMITH_PRODUCT(type, Element, a, b, columns)                               \
  OPSMITH_KERNEL_OF_OCCUPANCY(columns == 256 ? 1 : 2, type##_##a##_##b##_##columns, \
                              TensorMultiply) {                                     \
    multiply_on_tensor_cores<Element, Major::a, Major::b, columns>(arguments);      \
  }
#define OPSMITH_EACH_TILE(type, Element, a, b) \
  OPSMITH_PRODUCT(type, Element, a, b, 64)     \
  OPSMITH_PRODUCT(type, Element, a, b, 128)    \
  OPSMITH_PRODUCT(type, Element, a, b, 256)
#define OPSMITH_EACH_LAYOUT(type, Element) \
  OPSMITH_EACH_TILE(type, Element, k, k)   \
  OPSMITH_EACH_TILE(type, Element, k, mn)  \
  OPSMITH_EACH_TILE(type, Element, mn, k)  \
  OPSMITH_EACH_TILE(type, Element, mn, mn)

namespace opsmith::gpu {

OPSMITH_EACH_LAYOUT(float16, Float16)
OPSMITH_EACH_LAYOUT(bfloat16, BFloat16)
OPSMITH_EACH_TILE(int8, int8_t, k, k)

OPSMITH_KERNEL(pack_1, PackOperand) { pack<uint8_t>(arguments); }
OPSMITH_KERNEL(pack_2, PackOperand) { pack<uint16_t>(arguments); }
OPSMITH_KERNEL(pack_4, PackOperand) { pack<uint32_t>(arguments); }

}  // namespace opsmith::gpu
