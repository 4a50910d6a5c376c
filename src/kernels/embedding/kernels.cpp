#include "simd/target.h"

#include "kernels/embedding/dot.h"
#include "kernels/embedding/fill.h"
#include "kernels/embedding/kernels.h"
#include "kernels/embedding/pool.h"
#include "kernels/embedding/update.h"

namespace opsmith::OPSMITH_TARGET {

constinit const EmbeddingKernels embedding_kernels_table{
    .pool = pool<Vector>,
    .dot = dot<Vector>,
    .update = update<Vector>,
    .fill_uniform = fill_uniform<Vector>,
};

}  // namespace opsmith::OPSMITH_TARGET
