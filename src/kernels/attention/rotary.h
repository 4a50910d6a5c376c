#pragma once

#include <cstdint>

#include "kernels/attention/kernels.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

template <class V>
void rotate_row(const RotaryRow& given) {
  const RotaryRow row = given;
  if (row.interleaved) {
    // These are plain loops, which the compiler turns into shuffles.
    const auto turn = [&](int64_t step) OPSMITH_INLINE_LAMBDA {
      for (int64_t i = 0; i < row.pairs; ++i) {
        const float a = row.x[2 * i], b = row.x[2 * i + 1];
        const float first = a * row.cos[step * i] - b * row.sin[step * i];
        const float second = b * row.cos[step * (i + 1) - 1] + a * row.sin[step * (i + 1) - 1];
        row.out[2 * i] = first;
        row.out[2 * i + 1] = second;
      }
    };
    return row.by_column ? turn(2) : turn(1);
  }
  const int64_t other = row.by_column ? row.pairs : 0;
  simd::for_each_vector<V>(row.pairs, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
    const auto at = [&](const float* array)
                        OPSMITH_INLINE_LAMBDA { return V::load(array + i, rest...); };
    const auto a = at(row.x), b = at(row.x + row.pairs);
    V::store(row.out + i, V::sub(V::mul(a, at(row.cos)), V::mul(b, at(row.sin))), rest...);
    V::store(row.out + row.pairs + i,
             V::add(V::mul(b, at(row.cos + other)), V::mul(a, at(row.sin + other))), rest...);
  });
}

}  // namespace opsmith::OPSMITH_TARGET
