#pragma once

// The arithmetic of each unary and binary operator. Both call `use(functor)`.

#include "kernels/elementwise/kernels.h"
#include "simd/activations.h"
#include "simd/transcendental.h"

namespace opsmith::OPSMITH_TARGET {

template <class V>
OPSMITH_INLINE auto scaled_if_negative(typename V::Float x, typename V::Float slope) {
  return V::if_less(x, V::splat(0.0F), V::mul(x, slope), x);
}

#define OPSMITH_FUNCTION(enumerator, parameters, ...) \
  case enumerator:                                    \
    return use([=] parameters OPSMITH_INLINE_LAMBDA { return __VA_ARGS__; })

/// `relu` is left to `clamp`.
template <class V>
OPSMITH_INLINE void with_function(Unary function, float min, float max, float alpha,
                                  const auto& use) {
  using enum Unary;
  using simd::Toward;
  using X = typename V::Float;
  switch (function) {
    OPSMITH_FUNCTION(abs, (X x), simd::abs<V>(x));
    OPSMITH_FUNCTION(neg, (X x), V::as_float(V::bit_xor(V::as_bits(x), V::splat_bits(0x80000000))));
    OPSMITH_FUNCTION(square, (X x), V::mul(x, x));
    OPSMITH_FUNCTION(sqrt, (X x), V::sqrt(x));
    OPSMITH_FUNCTION(rsqrt, (X x), V::div(V::splat(1.0F), V::sqrt(x)));
    case relu:
      OPSMITH_FUNCTION(clamp, (X x), V::clamp(x, V::splat(min), V::splat(max)));
      OPSMITH_FUNCTION(leaky_relu, (X x), scaled_if_negative<V>(x, V::splat(alpha)));
      OPSMITH_FUNCTION(elu, (X x),
                       V::if_less(x, V::splat(0.0F),
                                  V::mul(simd::expm1_of_nonpositive<V>(x), V::splat(alpha)), x));
      OPSMITH_FUNCTION(hardsigmoid, (X x), simd::hardsigmoid<V>(x));
      OPSMITH_FUNCTION(hardswish, (X x), V::mul(x, simd::hardsigmoid<V>(x)));
      OPSMITH_FUNCTION(sigmoid, (X x), simd::sigmoid<V>(x));
      OPSMITH_FUNCTION(silu, (X x), V::mul(x, simd::sigmoid<V>(x)));
      OPSMITH_FUNCTION(round, (X x), V::template whole<Toward::nearest>(x));
      OPSMITH_FUNCTION(trunc, (X x), V::template whole<Toward::zero>(x));
      OPSMITH_FUNCTION(ceil, (X x), V::template whole<Toward::above>(x));
      OPSMITH_FUNCTION(floor, (X x), V::template whole<Toward::below>(x));
      OPSMITH_FUNCTION(tanh, (X x), simd::tanh<V>(x));
      OPSMITH_FUNCTION(gelu, (X x), simd::gelu<V>(x));
      OPSMITH_FUNCTION(gelu_tanh, (X x), simd::gelu_tanh<V>(x));
      OPSMITH_FUNCTION(exp, (X x), simd::exp<V>(x));
      OPSMITH_FUNCTION(log, (X x), simd::log<V>(x));
      OPSMITH_FUNCTION(erf, (X x), simd::erf<V>(x));
  }
}

template <class V>
OPSMITH_INLINE void with_function(Binary function, const auto& use) {
  using enum Binary;
  using X = typename V::Float;
  switch (function) {
    OPSMITH_FUNCTION(add, (X a, X b), V::add(a, b));
    OPSMITH_FUNCTION(sub, (X a, X b), V::sub(a, b));
    OPSMITH_FUNCTION(mul, (X a, X b), V::mul(a, b));
    OPSMITH_FUNCTION(div, (X a, X b), V::div(a, b));
    OPSMITH_FUNCTION(minimum, (X a, X b), simd::min_or_nan<V>(a, b));
    OPSMITH_FUNCTION(maximum, (X a, X b), simd::max_or_nan<V>(a, b));
    OPSMITH_FUNCTION(squared_difference, (X a, X b), V::mul(V::sub(a, b), V::sub(a, b)));
    OPSMITH_FUNCTION(prelu, (X a, X b), scaled_if_negative<V>(a, b));
    OPSMITH_FUNCTION(pow, (X a, X b), simd::pow<V>(a, b));
  }
}

#undef OPSMITH_FUNCTION

}  // namespace opsmith::OPSMITH_TARGET
