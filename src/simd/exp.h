#pragma once

#include "base/inline.h"

namespace opsmith::simd {

/// Returns `finish(n, r, (e^r - 1) / r)`, where x = n ln 2 + r.
template <class V>
OPSMITH_INLINE auto with_exponent_split(typename V::Float x, const auto& finish) {
  const auto power = V::round(V::mul(x, V::splat(1.44269504F)));
  // ln 2 in two parts, of which the first times the power is exact.
  auto rest = V::fma(V::convert(power), V::splat(-0.693359375F), x);
  rest = V::fma(V::convert(power), V::splat(2.12194440e-4F), rest);
  auto series = V::splat(1.0F / 5040);
  constexpr float coefficients[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1};
  for (const float coefficient : coefficients) series = V::fma(series, rest, V::splat(coefficient));
  return finish(power, rest, series);
}

/// 2^n, which is zero for an n of -127.
template <class V>
OPSMITH_INLINE auto two_to(typename V::Bits n) {
  return V::as_float(V::shift_left(V::add_bits(n, V::splat_bits(127)), 23));
}

/// The same split with 2^n in the place of n. For x <= 0, taken as at least -88.
template <class V>
OPSMITH_INLINE auto with_reduced_exponent(typename V::Float x, const auto& finish) {
  return with_exponent_split<V>(V::clamp(x, V::splat(-88.0F), V::splat(0.0F)),
                                [&](auto power, auto rest, auto series) OPSMITH_INLINE_LAMBDA {
                                  return finish(two_to<V>(power), rest, series);
                                });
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
