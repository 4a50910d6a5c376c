#include "simd/target.h"

#include "kernels/gemm/kernels.h"
#include "kernels/gemm/steps.h"
#include "kernels/gemm/tile.h"

namespace opsmith::OPSMITH_TARGET {
namespace {

template <class V>
constexpr BFloat16Kernels table_of() {
  if constexpr (requires(typename V::Float sums, typename V::Bits a) {
                  V::add_bfloat16_pairs(sums, a, a);
                })
    return {microkernel<V, BFloat16Step<V>>()};
  else
    return {};
}

}  // namespace

constinit const BFloat16Kernels bfloat16_kernels_table = table_of<Vector>();

}  // namespace opsmith::OPSMITH_TARGET
