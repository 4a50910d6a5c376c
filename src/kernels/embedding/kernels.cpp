#include "simd/target.h"

#include "kernels/embedding/dot.h"
#include "kernels/embedding/fill.h"
#include "kernels/embedding/kernels.h"
#include "kernels/embedding/pool.h"
#include "kernels/embedding/update.h"
#include "kernels/serving/decoders.h"

namespace opsmith::OPSMITH_TARGET {
namespace {

void pool(const Rows& table, const Bags& bags, const Rows& out) {
  with_float_type(table.dtype, [&]<class Element>(Element) {
    pool_decoded<Vector>(table, FloatDecoder<Vector, Element>{}, bags, out);
  });
}

}  // namespace

constinit const EmbeddingKernels embedding_kernels_table{
    .pool = pool,
    .dot = dot<Vector>,
    .sum_gradients = sum_all_gradients<Vector>,
    .update = update<Vector>,
    .fill_uniform = fill_uniform<Vector>,
};

}  // namespace opsmith::OPSMITH_TARGET
