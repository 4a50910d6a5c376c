#pragma once

// The kernels of layer, RMS and group norms. A variance is always taken about the mean, in a second
// pass, because the mean of squares would cancel where the mean is large.

#include <cstdint>

#include "kernels/elementwise/reductions.h"

namespace opsmith::OPSMITH_TARGET {

template <class V>
void normalize_row(const NormRow& given) {
  using Sum = Fold<V, Reduction::sum>;
  const NormRow row = given;
  const auto count = static_cast<float>(row.count);
  const float* x = row.x;
  float mean = 0;
  if (row.residual != nullptr) {
    mean = Sum::of_row(row.count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      const auto sum = V::add(V::load(x + i, rest...), V::load(row.residual + i, rest...));
      V::store(row.sum + i, sum, rest...);
      return sum;
    });
    x = row.sum;
  } else if (row.centres) {
    mean = Sum::of_row(row.count, [&](int64_t i, auto... rest)
                                      OPSMITH_INLINE_LAMBDA { return V::load(x + i, rest...); });
  }
  const auto centre = V::splat(row.centres ? mean / count : 0.0F);
  const auto centred = [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
    return V::sub(V::load(x + i, rest...), centre);
  };
  const float squares = Sum::of_row(row.count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
    return V::mul(centred(i, rest...), centred(i, rest...));
  });
  const auto inverse = V::splat(1 / __builtin_sqrtf(squares / count + row.epsilon));
  simd::for_each_vector<V>(row.count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
    auto result = V::mul(centred(i, rest...), inverse);
    if (row.weight != nullptr) result = V::mul(result, V::load(row.weight + i, rest...));
    if (row.bias != nullptr) result = V::add(result, V::load(row.bias + i, rest...));
    V::store(row.out + i, result, rest...);
  });
}

template <class V>
void column_moments(const float* x, int64_t rows, int64_t count, float* means, float* squares) {
  simd::for_each_vector<V>(count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
    auto mean = V::splat(0.0F), sum = V::splat(0.0F);
    for (int64_t r = 0; r < rows; ++r) mean = V::add(mean, V::load(x + r * count + i, rest...));
    mean = V::div(mean, V::splat(static_cast<float>(rows)));
    for (int64_t r = 0; r < rows; ++r) {
      const auto centred = V::sub(V::load(x + r * count + i, rest...), mean);
      sum = V::fma(centred, centred, sum);
    }
    V::store(means + i, mean, rest...);
    V::store(squares + i, sum, rest...);
  });
}

template <class V>
void normalize_columns(const float* x, int64_t rows, int64_t count, const float* terms,
                       float* out) {
  for (int64_t r = 0; r < rows; ++r, x += count, out += count) {
    simd::for_each_vector<V>(count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      const auto centred = V::sub(V::load(x + i, rest...), V::load(terms + i, rest...));
      V::store(out + i,
               V::fma(centred, V::load(terms + count + i, rest...),
                      V::load(terms + 2 * count + i, rest...)),
               rest...);
    });
  }
}

}  // namespace opsmith::OPSMITH_TARGET
