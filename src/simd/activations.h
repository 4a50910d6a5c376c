#pragma once

// The activation functions that both the elementwise operators and a product's epilogue apply.

#include "opsmith/activation.h"
#include "simd/exp.h"
#include "simd/math.h"

namespace opsmith::simd {

template <class V>
OPSMITH_INLINE auto sigmoid(typename V::Float x) {
  const auto one = V::splat(1.0F);
  const auto e = exp_of_nonpositive<V>(V::mul(abs<V>(x), V::splat(-1.0F)));
  return V::div(V::if_less(x, V::splat(0.0F), e, one), V::add(e, one));
}

template <class V>
OPSMITH_INLINE auto hardsigmoid(typename V::Float x) {
  return V::mul(V::clamp(V::add(x, V::splat(3.0F)), V::splat(0.0F), V::splat(6.0F)),
                V::splat(1.0F / 6));
}

template <class V>
OPSMITH_INLINE auto tanh(typename V::Float x) {
  const auto less_one = expm1_of_nonpositive<V>(V::mul(abs<V>(x), V::splat(-2.0F)));
  return with_sign_of<V>(V::div(less_one, V::add(less_one, V::splat(2.0F))), x);
}

/// x times the normal distribution function, as max(x, 0) - |x| * (the tail beyond |x|). The tail's
/// logarithm is a polynomial, fitted by weighted minimax to within 4e-8 of the result, so there is
/// no division. It is to base 2, so that its whole part comes off exactly, in two additions. The
/// polynomial keeps falling, and from 12 on the tail is zero.
template <class V>
OPSMITH_INLINE auto gelu(typename V::Float x) {
  const auto size = V::min(V::splat(13.0F), abs<V>(x));
  auto exponent = V::splat(-1.020184618e-06F);
  constexpr float logarithm[] = {
      1.731996965e-05F,  -8.088834039e-05F, -3.893030698e-04F, 7.385011022e-03F,
      -5.270759878e-02F, -4.591450138e-01F, -1.151111255F,     -1};
  for (const float coefficient : logarithm)
    exponent = V::fma(exponent, size, V::splat(coefficient));
  return with_power_split<V, -1>(exponent, [&](auto whole, auto rest) OPSMITH_INLINE_LAMBDA {
    return V::fma(V::mul(size, whole), rest, V::max(x, V::splat(0.0F)));
  });
}

/// (1 + tanh(u)) / 2 is the sigmoid of 2u.
template <class V>
OPSMITH_INLINE auto gelu_tanh(typename V::Float x) {
  const auto slope = V::fma(V::mul(x, x), V::splat(0.0713548163F), V::splat(1.59576912F));
  return V::mul(x, sigmoid<V>(V::mul(x, slope)));
}

/// Calls `use(function)`, unless the activation is none.
template <class V>
OPSMITH_INLINE void with_activation(Activation activation, const auto& use) {
  using X = typename V::Float;
  switch (activation) {
    case Activation::none:
      return;
    case Activation::gelu:
      return use([](X x) OPSMITH_INLINE_LAMBDA { return gelu<V>(x); });
    case Activation::gelu_tanh:
      return use([](X x) OPSMITH_INLINE_LAMBDA { return gelu_tanh<V>(x); });
    case Activation::silu:
      return use([](X x) OPSMITH_INLINE_LAMBDA { return V::mul(x, sigmoid<V>(x)); });
    case Activation::hardswish:
      return use([](X x) OPSMITH_INLINE_LAMBDA { return V::mul(x, hardsigmoid<V>(x)); });
    case Activation::sigmoid:
      return use([](X x) OPSMITH_INLINE_LAMBDA { return sigmoid<V>(x); });
    case Activation::tanh:
      return use([](X x) OPSMITH_INLINE_LAMBDA { return tanh<V>(x); });
  }
}

}  // namespace opsmith::simd
