#pragma once

#include <cstdint>

#include "base/half.h"
#include "base/prefetch.h"
#include "kernels/embedding/kernels.h"
#include "kernels/random/philox.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

template <class V>
void fill_uniform(const Rows& table, const FilledRows& filled, float low, float range,
                  PhiloxKey key, RowScratch scratch) {
  const int64_t blocks = divide_up(table.width, 4);
  const int64_t rows_at_once = blocks < philox_group_limit ? philox_group_limit / blocks : 1;
  with_float_type(table.dtype, [&]<class Element>(Element) {
    const int64_t row_bytes = table.width * sizeof(Element), lead = prefetch_distance(row_bytes);
    for (int64_t first = filled.first; first < filled.last; first += rows_at_once) {
      const int64_t rows = filled.last - first < rows_at_once ? filled.last - first : rows_at_once;
      philox_subsequences<V>(
          key, [&](int64_t i) { return filled.subsequence(first + i); }, rows, blocks,
          scratch.random);
      for (int64_t i = 0; i < rows; ++i) {
        if (filled.rows != nullptr && first + i + lead < filled.last)
          prefetch(table.at(filled.rows[first + i + lead]), row_bytes);
        const uint32_t* words = scratch.random + 4 * blocks * i;
        Element* out = table.at<Element>(filled.row(first + i));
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
