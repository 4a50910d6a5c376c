#pragma once

// From random words to numbers. The functions are plain arithmetic without branches, so that loops
// over them vectorise, and so that every instruction set and GPU gives the same bits.

#include <cstdint>
#include <type_traits>

#include "base/inline.h"

namespace opsmith::variates {

template <class T>
struct Layout {
  static constexpr bool single = sizeof(T) == 4;
  using Bits = std::conditional_t<single, uint32_t, uint64_t>;
  static constexpr int fraction_bits = single ? 23 : 52;
  static constexpr Bits bias = single ? 127 : 1023;
  /// Adding it leaves the nearest integer in the low bits.
  static constexpr T shifter = single ? 0x1.8p23 : 0x1.8p52;

  OPSMITH_INLINE static Bits bits(T x) { return __builtin_bit_cast(Bits, x); }
  OPSMITH_INLINE static T value(Bits x) { return __builtin_bit_cast(T, x); }
};

constexpr double inverse_factorial(int n) { return n <= 1 ? 1 : inverse_factorial(n - 1) / n; }

/// The sum over i < count of x^i / (first + i * step)!, or without the factorial.
template <int count, int first, int step, bool factorial, class T>
OPSMITH_INLINE T series(T x) {
  constexpr auto term =
      static_cast<T>(factorial ? inverse_factorial(first) : 1.0 / (first == 0 ? 1 : first));
  if constexpr (count == 1)
    return term;
  else
    return term + x * series<count - 1, first + step, step, factorial>(x);
}

/// For a positive normal number.
template <class T>
OPSMITH_INLINE T logarithm(T x) {
  using L = Layout<T>;
  // x = 2^e m, with m from the root of a half to the root of two.
  const auto biased = (L::bits(x) + L::bits(T{1}) - L::bits(static_cast<T>(0.7071067811865476))) >>
                      L::fraction_bits;
  const T m = L::value(L::bits(x) - ((biased - L::bias) << L::fraction_bits));
  const T e = L::value(L::bits(L::shifter) + biased - L::bias) - L::shifter;
  const T s = (m - 1) / (m + 1);
  return e * static_cast<T>(0.6931471805599453) +
         2 * s * series<L::single ? 5 : 11, 1, 2, false>(s * s);
}

template <class T>
OPSMITH_INLINE T exponential(T x) {
  using L = Layout<T>;
  // Limiting its bits keeps a comparison of floats, which could trap, out of a vectorised loop.
  const auto sign = L::bits(x) & L::bits(T{-0.0}), size = L::bits(x) ^ sign,
             most = L::bits(L::single ? 110 : 800);
  x = L::value(sign | (size < most ? size : most));
  const auto nearest = [](T value)
                           OPSMITH_INLINE_LAMBDA { return value + L::shifter - L::shifter; };
  const auto two_to = [](T whole) OPSMITH_INLINE_LAMBDA {
    return L::value((L::bits(whole + L::shifter) + L::bias) << L::fraction_bits);
  };
  const T power = nearest(x * static_cast<T>(1.4426950408889634)), half = nearest(power / 2);
  // ln 2 in two parts, of which the first times the power is exact.
  const T rest =
      x - power * static_cast<T>(0.693145751953125) - power * static_cast<T>(1.4286068203094173e-6);
  return series<L::single ? 8 : 14, 0, 1, true>(rest) * two_to(half) * two_to(power - half);
}

template <class T>
struct Pair {
  T first;
  T second;
};

/// Box and Muller's transform of two numbers on (0, 1].
template <class T>
OPSMITH_INLINE Pair<T> normal_pair(T u, T turns) {
  using L = Layout<T>;
  const T square = 0 - 2 * logarithm(u);
  const T radius = L::single ? __builtin_sqrtf(static_cast<float>(square))
                             : static_cast<T>(__builtin_sqrt(square));
  const T shifted = 4 * turns + L::shifter;
  const T angle = (4 * turns - (shifted - L::shifter)) * static_cast<T>(1.5707963267948966);
  const auto sine = L::bits(angle * series<L::single ? 5 : 9, 1, 2, true>(-angle * angle));
  const auto cosine = L::bits(series<L::single ? 6 : 9, 0, 2, true>(-angle * angle));
  // Each quarter turn exchanges the two, and changes one sign.
  const auto quarters = L::bits(shifted), exchange = (sine ^ cosine) & (0 - (quarters & 1));
  constexpr int to_sign = 8 * sizeof(T) - 2;
  return {radius * L::value(sine ^ exchange ^ (quarters & 2) << to_sign),
          radius * L::value(cosine ^ exchange ^ ((quarters + 1) & 2) << to_sign)};
}

// Numbers on (0, 1], as rocRAND makes them.

OPSMITH_INLINE float uniform(uint32_t word) {
  return static_cast<float>(word) * 0x1p-32F + 0x1p-32F;
}
OPSMITH_INLINE float uniform_of_half(uint32_t half) {
  return static_cast<float>(static_cast<int32_t>(half) + 1) * 0x1p-16F;
}
/// From the 53 bits of `high` * 2^32 + `low`.
OPSMITH_INLINE double uniform(uint32_t low, uint32_t high) {
  return (static_cast<int32_t>(high) * 0x1p32 + static_cast<double>(low) + 1) * 0x1p-53;
}

/// From two words for float32, and four for float64.
template <class T>
OPSMITH_INLINE Pair<T> normal_pair(const uint32_t* w) {
  if constexpr (sizeof(T) == 4)
    return normal_pair(uniform(w[0]), uniform(w[1]));
  else
    return normal_pair(uniform(w[0] ^ w[1] << 21, w[1] >> 11),
                       uniform(w[2] ^ w[3] << 21, w[3] >> 11));
}

}  // namespace opsmith::variates
