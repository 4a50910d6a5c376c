#include "simd/target.h"

#include "kernels/embedding/pool.h"
#include "kernels/serving/decoders.h"
#include "kernels/serving/kernels.h"

namespace opsmith::OPSMITH_TARGET {
namespace {

void pool(const Rows& table, const RowType& type, const Bags& bags, const Rows& out) {
  with_code_decoder<Vector>(type,
                            [&](auto decoder) { pool_decoded<Vector>(table, decoder, bags, out); });
}

}  // namespace

constinit const ServingKernels serving_kernels_table{.pool = pool};

}  // namespace opsmith::OPSMITH_TARGET
