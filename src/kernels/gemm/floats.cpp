#include "simd/target.h"

#include "kernels/gemm/copy_block.h"
#include "kernels/gemm/dot_tile.h"
#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/kernels.h"
#include "kernels/gemm/steps.h"
#include "kernels/gemm/strided_row.h"
#include "kernels/gemm/tile.h"

namespace opsmith::OPSMITH_TARGET {

constinit const FloatKernels float_kernels_table{
    .float32 = microkernel<Vector, FloatStep<Vector, float>>(),
    .float64 = microkernel<Vector, FloatStep<Vector::Doubles, double>>(),
    .copy_block = copy_block<Vector>,
    .complete_complex_panel = complete_complex_panel<Vector>,
    .gather_bytes = gather_bytes<Vector>,
    .multiply_strided_row = multiply_strided_row<Vector>,
    .multiply_dots = multiply_float_dots<Vector>,
    .finish = finish<Vector>,
    .finish_fused = finish_fused<Vector>,
};

}  // namespace opsmith::OPSMITH_TARGET
