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

/// Returns `finish(2^n, sign * 2^(x - n))`, where n is the whole number nearest to x <= 0. The
/// first is zero from an x of -127 on, and the second is a minimax polynomial, right to within
/// 1e-7.
template <class V, int sign>
OPSMITH_INLINE auto with_power_split(typename V::Float x, const auto& finish) {
  x = V::max(V::splat(-127.0F), x);
  // This sum has n, with a float's bias, in its low bits.
  const auto shifter = V::splat(0x1.8p23F + 127), shifted = V::add(x, shifter);
  const auto fraction = V::sub(x, V::sub(shifted, shifter));
  auto power = V::splat(sign * 1.326472721e-03F);
  constexpr float coefficients[] = {9.671512812e-03F, 5.550733745e-02F, 2.402224208e-01F,
                                    6.931469776e-01F, 1};
  for (const float coefficient : coefficients)
    power = V::fma(power, fraction, V::splat(sign * coefficient));
  return finish(V::as_float(V::shift_left(V::as_bits(shifted), 23)), power);
}

/// e^x for x <= 0, as a softmax's weight. It takes two thirds of `exp_of_nonpositive`'s operations,
/// and its error is small beside 1, where that one's is small beside the result. A NaN stays.
template <class V>
OPSMITH_INLINE auto softmax_weight(typename V::Float x) {
  return with_power_split<V, 1>(V::mul(x, V::splat(1.44269504F)),
                                [](auto whole, auto rest)
                                    OPSMITH_INLINE_LAMBDA { return V::mul(whole, rest); });
}

}  // namespace opsmith::simd
