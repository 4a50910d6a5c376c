#pragma once

// How well each of several grids of integer codes fits one group of weights.

#include <cstdint>

#include "kernels/formats/kernels.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

// A lane holds a grid, and not a weight, so no sum crosses lanes. With no fused multiply-add
// either, every instruction set computes the same bits, and so chooses the same codes.
template <class V>
void measure_grids(const WeightGroup& group, const Grids& grids, GridErrors& errors) {
  simd::for_each_vector<V>(grid_count, [&](int64_t first, auto... rest) OPSMITH_INLINE_LAMBDA {
    const auto inverse = V::load(grids.inverse_scale + first, rest...);
    const auto offset = V::load(grids.offset + first, rest...);
    const auto lowest = V::splat(group.lowest_code);
    const auto highest = V::splat(group.highest_code);
    auto code_sum = V::splat(0.0F);
    auto code_squares = code_sum;
    auto miss_sum = code_sum;
    auto miss_squares = code_sum;
    auto products = code_sum;
    for (int64_t i = 0; i < group.count; ++i) {
      const auto exact = V::sub(V::mul(V::splat(group.values[i]), inverse), offset);
      const auto code = V::convert(V::round(V::min(V::max(exact, lowest), highest)));
      const auto miss = V::sub(exact, code);
      const auto weighted_code = V::mul(code, V::splat(group.importance[i]));
      const auto weighted_miss = V::mul(miss, V::splat(group.importance[i]));
      code_sum = V::add(code_sum, weighted_code);
      code_squares = V::add(code_squares, V::mul(weighted_code, code));
      miss_sum = V::add(miss_sum, weighted_miss);
      miss_squares = V::add(miss_squares, V::mul(weighted_miss, miss));
      products = V::add(products, V::mul(weighted_code, miss));
    }
    V::store(errors.code_sum + first, code_sum, rest...);
    V::store(errors.code_squares + first, code_squares, rest...);
    V::store(errors.miss_sum + first, miss_sum, rest...);
    V::store(errors.miss_squares + first, miss_squares, rest...);
    V::store(errors.products + first, products, rest...);
  });
}

}  // namespace opsmith::OPSMITH_TARGET
