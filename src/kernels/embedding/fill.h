#pragma once

#include <cstdint>

#include "base/half.h"
#include "kernels/embedding/kernels.h"
#include "kernels/random/philox.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

template <class V>
void fill_uniform(const Rows& table, int64_t first, int64_t last, float low, float range,
                  PhiloxKey key, RowScratch scratch) {
  const int64_t blocks = divide_up(table.width, 4);
  const int64_t rows_at_once = blocks < philox_group_limit ? philox_group_limit / blocks : 1;
  with_float_type(table.dtype, [&]<class Element>(Element) {
    for (int64_t row = first; row < last; row += rows_at_once) {
      const int64_t rows = last - row < rows_at_once ? last - row : rows_at_once;
      philox_subsequences<V>(key, [&](int64_t i) { return row + i; }, rows, blocks, scratch.random);
      for (int64_t i = 0; i < rows; ++i) {
        const uint32_t* words = scratch.random + 4 * blocks * i;
        Element* out = table.at<Element>(row + i);
        simd::for_each_vector<V>(table.width, [&](int64_t d, auto... rest) {
          const auto steps = V::convert(V::shift_right(V::load_bits(words + d), 8));
          // Not fused, so that every level gives the same bits.
          const auto value = V::add(V::mul(steps, V::splat(range * 0x1p-24F)), V::splat(low));
          V::store(out + d, value, rest...);
        });
      }
    }
  });
}

}  // namespace opsmith::OPSMITH_TARGET
