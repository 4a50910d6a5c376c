#include "simd/target.h"

#include "kernels/gemm/copy_block.h"
#include "kernels/gemm/dot_tile.h"
#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/float_tile.h"
#include "kernels/gemm/integer_tile.h"
#include "kernels/gemm/kernels.h"
#include "kernels/gemm/stored_floats.h"
#include "kernels/gemm/strided_row.h"

namespace opsmith::OPSMITH_TARGET {
namespace {

template <class V, int... row>
constexpr GemmKernels table_of(std::integer_sequence<int, row...> /*rows*/) {
  return {
      .lanes = V::lanes(),
      .panel_columns = panel_columns<V>(),
      .double_panel_columns = panel_vectors<V> * V::Doubles::lanes(),
      .quads = V::quads,
      .multiply = {{multiply_floats<V, V, float, row + 1>...},
                   {multiply_floats<V, typename V::Doubles, double, row + 1>...},
                   {multiply_integers<V, false, row + 1>...},
                   {multiply_integers<V, !simd::has_quads<V>, row + 1>...}},
      .copy_block = copy_block<V>,
      .complete_complex_panel = complete_complex_panel<V>,
      .gather_bytes = gather_bytes<V>,
      .expand_floats = expand_floats<V>,
      .expand_integers = expand_integers<V>,
      .multiply_float_row = multiply_float_row<V>,
      .multiply_integer_row = multiply_integer_row<V>,
      .multiply_strided_row = multiply_strided_row<V>,
      .multiply_dots = multiply_dots<V>,
      .arrange_bytes = arrange_bytes<V>,
      .finish = finish<V>,
  };
}

}  // namespace

constinit const GemmKernels gemm_kernels_table =
    table_of<Vector>(std::make_integer_sequence<int, most_tile_rows>{});

}  // namespace opsmith::OPSMITH_TARGET
