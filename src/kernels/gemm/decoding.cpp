#include "simd/target.h"

#include "kernels/gemm/kernels.h"
#include "kernels/gemm/stored_floats.h"

namespace opsmith::OPSMITH_TARGET {

constinit const DecodingKernels decoding_kernels_table{
    .expand_floats = expand_floats<Vector>,
    .multiply_row = multiply_float_row<Vector>,
};

}  // namespace opsmith::OPSMITH_TARGET
