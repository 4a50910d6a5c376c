#include "simd/target.h"

#include "kernels/gemm/block_tile.h"
#include "kernels/gemm/dot_tile.h"
#include "kernels/gemm/integer_row.h"
#include "kernels/gemm/kernels.h"
#include "kernels/gemm/tile.h"

namespace opsmith::OPSMITH_TARGET {
namespace {

// Each kind of weights gets the fastest step that the level has and that is exact for it.
template <class V>
constexpr IntegerKernels integer_table() {
  constexpr bool quads = simd::has_quads<V>;
  using Bytes = std::conditional_t<quads, QuadsStep<V>, HalvesStep<V>>;
  using Small = std::conditional_t<!quads && simd::has_small_quads<V>, SmallQuadsStep<V>, Bytes>;
  using Nibbles =
      std::conditional_t<!quads && (simd::has_small_quads<V> || simd::has_signed_byte_pairs<V>),
                         NibblesStep<V>, Bytes>;
  IntegerKernels table{
      .bytes = microkernel<V, Bytes>(),
      .small_bytes = microkernel<V, Small>(),
      .scaled_bytes = microkernel<V, Bytes, true>(),
      .scaled_small_bytes = microkernel<V, Small, true>(),
      .scaled_nibbles = microkernel<V, Nibbles, true>(),
      .expand_codes = expand_codes<V>,
      .expand_scales = expand_scales<V>,
      .multiply_row = multiply_integer_row<V>,
      .multiply_dots = nullptr,
      .arrange_left = arrange_left<V>,
      .sum_runs = sum_runs<V>,
      .blocks = {block_kernel<V, 4>(), block_kernel<V, 5>(), block_kernel<V, 6>(),
                 block_kernel<V, 8>()},
      .quantize_blocks = quantize_blocks<V>,
  };
  if constexpr (quads) table.multiply_dots = multiply_dots<V, uint32_t>;
  return table;
}

}  // namespace

constinit const IntegerKernels integer_kernels_table = integer_table<Vector>();

}  // namespace opsmith::OPSMITH_TARGET
