#pragma once

#include "base/inline.h"

namespace opsmith::simd {

/// Returns `finish(2^n, r, (e^r - 1) / r)`, where x = n ln 2 + r. For x <= 0, taken as at least
/// -88.
template <class V>
OPSMITH_INLINE auto with_reduced_exponent(typename V::Float x, const auto& finish) {
  x = V::clamp(x, V::splat(-88.0F), V::splat(0.0F));
  const auto power = V::round(V::mul(x, V::splat(1.44269504F)));
  // ln 2 in two parts, of which the first times the power is exact.
  auto rest = V::fma(V::convert(power), V::splat(-0.693359375F), x);
  rest = V::fma(V::convert(power), V::splat(2.12194440e-4F), rest);
  auto series = V::splat(1.0F / 5040);
  constexpr float coefficients[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1};
  for (const float coefficient : coefficients) series = V::fma(series, rest, V::splat(coefficient));
  return finish(V::as_float(V::shift_left(V::add_bits(power, V::splat_bits(127)), 23)), rest,
                series);
}

/// e^x for x <= 0, within 2 ULP down to -87. From -88 on it is zero. A NaN stays.
template <class V>
OPSMITH_INLINE auto exp_of_nonpositive(typename V::Float x) {
  return with_reduced_exponent<V>(x, [](auto scale, auto rest, auto series) OPSMITH_INLINE_LAMBDA {
    return V::mul(V::fma(series, rest, V::splat(1.0F)), scale);
  });
}

/// e^x - 1 for x <= 0, without cancellation near zero.
template <class V>
OPSMITH_INLINE auto expm1_of_nonpositive(typename V::Float x) {
  return with_reduced_exponent<V>(x, [](auto scale, auto rest, auto series) OPSMITH_INLINE_LAMBDA {
    return V::fma(V::mul(series, rest), scale, V::sub(scale, V::splat(1.0F)));
  });
}

}  // namespace opsmith::simd
