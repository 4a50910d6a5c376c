#include "simd/target.h"

#include "kernels/elementwise/kernels.h"
#include "kernels/elementwise/maps.h"
#include "kernels/elementwise/norms.h"
#include "kernels/elementwise/reductions.h"

namespace opsmith::OPSMITH_TARGET {

constinit const ElementwiseKernels elementwise_kernels_table{
    .unary = unary<Vector>,
    .binary = binary<Vector>,
    .multiply_add = multiply_add<Vector>,
    .complex_multiply = complex_multiply<Vector>,
    .convert = convert<Vector>,
    .clamp_codes = clamp_codes<Vector>,
    .look_up = look_up<Vector>,
    .reduce_rows = reduce_rows<Vector>,
    .reduce_columns = reduce_columns<Vector>,
    .softmax = softmax<Vector>,
    .normalize_row = normalize_row<Vector>,
    .column_moments = column_moments<Vector>,
    .normalize_columns = normalize_columns<Vector>,
};

}  // namespace opsmith::OPSMITH_TARGET
