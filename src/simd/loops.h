#pragma once

#include <cstdint>
#include <utility>

#include "base/inline.h"

namespace opsmith::simd {

/// No level has more 32-bit lanes. For sizing arrays, since `lanes()` need not be a constant.
inline constexpr int64_t max_lanes = 32;

/// std::integral_constant, with no function that two levels could share.
template <int number>
struct Constant {
  OPSMITH_INLINE constexpr operator int() const { return number; }
};

/// Calls `body(i)` for each whole vector of `count` elements, then `body(i, rest)` if some are
/// left. A body written as `(int64_t i, auto... rest)` hands `rest...` to its loads and stores.
template <class V, class Body>
OPSMITH_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + V::lanes() <= count; i += V::lanes()) body(i);
  if (i < count) body(i, count - i);
}

/// Calls `body` with each of the constants 0 to `count` - 1.
template <int count, class Body>
OPSMITH_INLINE void unrolled(const Body& body) {
  [&]<int... i>(std::integer_sequence<int, i...>) OPSMITH_INLINE_LAMBDA {
    (body(Constant<i>{}), ...);
  }(std::make_integer_sequence<int, count>{});
}

/// Calls `body(i, std::integer_sequence of the vectors' numbers)` for runs of `most` vectors, then
/// for single ones. The last call has a `rest`, if that vector is not whole.
template <class V, int most, class Body>
OPSMITH_INLINE void for_each_vectors(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + most * V::lanes() <= count; i += most * V::lanes())
    body(i, std::make_integer_sequence<int, most>{});
  for (; i + V::lanes() <= count; i += V::lanes()) body(i, std::integer_sequence<int, 0>{});
  if (i < count) body(i, std::integer_sequence<int, 0>{}, count - i);
}

/// The sum of `term(i) * other(i)` over `count` elements; both are called like a body above.
template <class V, class Term, class Other>
OPSMITH_INLINE float sum_of_products(int64_t count, const Term& term, const Other& other) {
  // Two chains, because one would wait out the latency of every multiply-add.
  auto even = V::splat(0.0F);
  auto odd = V::splat(0.0F);
  int64_t i = 0;
  for (; i + 2 * V::lanes() <= count; i += 2 * V::lanes()) {
    even = V::fma(term(i), other(i), even);
    odd = V::fma(term(i + V::lanes()), other(i + V::lanes()), odd);
  }
  if (i + V::lanes() <= count) {
    even = V::fma(term(i), other(i), even);
    i += V::lanes();
  }
  if (i < count) odd = V::fma(term(i, count - i), other(i, count - i), odd);
  return V::sum(V::add(even, odd));
}

}  // namespace opsmith::simd
