#pragma once

// Exponentials, logarithms, the error function and powers, for any argument. docs/elementwise.md
// gives each one's error.

#include <cstdint>

#include "simd/exp.h"
#include "simd/loops.h"
#include "simd/math.h"

namespace opsmith::simd {

/// The coefficients come highest first.
template <class V>
OPSMITH_INLINE auto polynomial(typename V::Float x, float highest, auto... lower) {
  auto sum = V::splat(highest);
  ((sum = V::fma(sum, x, V::splat(lower))), ...);
  return sum;
}

/// The power of two is applied in halves, so that the result can overflow or be subnormal.
template <class V>
OPSMITH_INLINE auto exp(typename V::Float x) {
  return with_exponent_split<V>(V::clamp(x, V::splat(-105.0F), V::splat(89.0F)),
                                [&](auto power, auto rest, auto series) OPSMITH_INLINE_LAMBDA {
                                  const auto half = V::shift_right_signed(power, 1);
                                  return V::mul(
                                      V::mul(V::fma(series, rest, V::splat(1.0F)), two_to<V>(half)),
                                      two_to<V>(V::sub_bits(power, half)));
                                });
}

/// With x = 2^n (1 + f), and s = f / (2 + f), log(1 + f) is f - s (f - 2s^2/3 - 2s^4/5 - ...).
template <class V>
OPSMITH_INLINE auto log(typename V::Float x) {
  const auto zero = V::splat(0.0F), least_normal = V::splat(0x1p-126F);
  const auto infinity = V::splat(__builtin_inff());
  const auto normal = V::if_less(x, least_normal, V::mul(x, V::splat(0x1p23F)), x);
  // Counting from the bits of the square root of a half keeps f within 0.42 of zero.
  const auto power =
      V::shift_right_signed(V::sub_bits(V::as_bits(normal), V::splat_bits(0x3f3504f3)), 23);
  const auto f = V::sub(V::as_float(V::sub_bits(V::as_bits(normal), V::shift_left(power, 23))),
                        V::splat(1.0F));
  const auto n = V::sub(V::convert(power), V::if_less(x, least_normal, V::splat(23.0F), zero));
  const auto s = V::div(f, V::add(f, V::splat(2.0F))), square = V::mul(s, s);
  const auto tail = V::mul(polynomial<V>(square, 2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3), square);
  const auto small = V::fma(s, V::sub(tail, f), V::mul(n, V::splat(-2.12194440e-4F)));
  const auto found = V::fma(n, V::splat(0.693359375F), V::add(small, f));
  // Testing the bits for zero keeps a subnormal apart from it, even where floats are flushed.
  const auto size = V::convert(V::as_bits(abs<V>(x)));
  const auto otherwise =
      V::if_less(size, V::splat(0.5F), V::splat(-__builtin_inff()), V::splat(__builtin_nanf("")));
  return V::if_less(zero, x, V::if_less(x, infinity, found, infinity), otherwise);
}

/// Below 1 it is an odd polynomial. Above, the logarithm of 1 - erf is a polynomial.
template <class V>
OPSMITH_INLINE auto erf(typename V::Float x) {
  const auto one = V::splat(1.0F);
  const auto size = V::min(V::splat(4.5F), abs<V>(x));
  const auto near = V::fma(
      polynomial<V>(V::mul(size, size), 7.875875112e-05F, -8.016864302e-04F, 5.189087425e-03F,
                    -2.685421201e-02F, 1.128359472e-01F, -3.761262667e-01F, 1.28379166e-01F),
      size, size);
  const auto far =
      V::sub(one, exp_of_nonpositive<V>(polynomial<V>(
                      V::sub(size, one), 1.715555259e-04F, -1.772759186e-03F, 9.817568060e-03F,
                      -4.145589415e-02F, -8.431304597e-01F, -2.638965575e+00F, -1.849605546e+00F)));
  return with_sign_of<V>(V::if_less(size, one, near, far), x);
}

/// 2^(y log2 x) for a positive, finite x. The product needs more bits than a float32 has, so this
/// is float64, with no branch, which lets the compiler vectorise a loop over it.
OPSMITH_INLINE float power_of_positive(double x, double y) {
  const auto bits = [](double a) OPSMITH_INLINE_LAMBDA { return __builtin_bit_cast(uint64_t, a); };
  const auto real = [](uint64_t a) OPSMITH_INLINE_LAMBDA { return __builtin_bit_cast(double, a); };
  constexpr double shifter = 0x1.8p52;
  const uint64_t biased = (bits(x) + (bits(1) - bits(0.70710678118654752))) >> 52;
  const double mantissa = real(bits(x) - (biased << 52) + bits(1));
  const double s = (mantissa - 1) / (mantissa + 1), t = s * s;
  const double series =
      1 + t * (1. / 3 + t * (1. / 5 + t * (1. / 7 + t * (1. / 9 + t * (1. / 11 + t * (1. / 13))))));
  double z =
      y * (real(bits(shifter) + biased) - (shifter + 1023) + s * series * 2.8853900817779268);
  z = z < -200 ? -200 : z;
  z = z > 200 ? 200 : z;
  const double shifted = z + shifter, r = (z - (shifted - shifter)) * 0.69314718055994531;
  const double high = 1. / 120 + r * (1. / 720 + r * (1. / 5040 + r * (1. / 40320)));
  const double result = 1 + r * (1 + r * (1. / 2 + r * (1. / 6 + r * (1. / 24 + r * high))));
  return static_cast<float>(real(bits(result) + (bits(shifted) << 52)));
}

/// The C library gets the lanes that have special rules: zeros, negatives, infinities and NaNs.
template <class V>
OPSMITH_INLINE auto pow(typename V::Float x, typename V::Float y) {
  alignas(64) float bases[max_lanes], exponents[max_lanes], results[max_lanes];
  V::store(bases, x);
  V::store(exponents, y);
  for (int64_t i = 0; i < V::lanes(); ++i) results[i] = power_of_positive(bases[i], exponents[i]);
  for (int64_t i = 0; i < V::lanes(); ++i) {
    if (!(bases[i] > 0 && bases[i] + __builtin_fabsf(exponents[i]) < __builtin_inff()))
      results[i] = __builtin_powf(bases[i], exponents[i]);
  }
  return V::load(results);
}

}  // namespace opsmith::simd
