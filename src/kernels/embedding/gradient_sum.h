#pragma once

#include <cstdint>

#include "base/half.h"
#include "base/prefetch.h"
#include "kernels/embedding/kernels.h"
#include "kernels/embedding/row_sum.h"

namespace opsmith::OPSMITH_TARGET {

/// The occurrences' rows of the incoming gradient, as terms for `sum_rows`.
template <class V, class Element, bool clip>
struct GradientTerms {
  Occurrences occurrences;
  int64_t distance;

  OPSMITH_INLINE const Element* upcoming(int64_t i) const {
    return row(i + distance < occurrences.count ? i + distance : i);
  }
  template <class Add>
  OPSMITH_INLINE void visit(int64_t i, const Add& add) const {
    add(row(i), V::splat(occurrences.source(i).scale));
  }
  OPSMITH_INLINE auto prepare(typename V::Float value) const {
    const float limit = occurrences.max_gradient;
    return clip ? V::clamp(value, V::splat(-limit), V::splat(limit)) : value;
  }
  OPSMITH_INLINE const Element* row(int64_t i) const {
    return reinterpret_cast<const Element*>(occurrences.source(i).gradient);
  }
};

template <class V, class Element, bool clip, int last_tile>
void sum_gradients(const Occurrences& occurrences, int64_t distance, int64_t begin, int64_t end,
                   int64_t width, float* out) {
  const GradientTerms<V, Element, clip> terms{occurrences, distance};
  sum_rows<V, last_tile>(terms, begin, end, width, [&](const auto& for_each) OPSMITH_INLINE_LAMBDA {
    for_each([&](auto sum, int64_t column, auto... count)
                 OPSMITH_INLINE_LAMBDA { V::store(out + column, sum, count...); });
  });
}

/// The function that sums these occurrences. Calling it through a pointer keeps the gradient's
/// type and width from multiplying with the weights' type and the optimizer.
template <class V>
auto gradient_summer(const Occurrences& occurrences, int64_t width) {
  return with_float_type(occurrences.dtype, [&]<class Element>(Element) {
    return with_last_tile<V>(width, [&](auto last_tile) {
      return occurrences.clipped() ? &sum_gradients<V, Element, true, last_tile>
                                   : &sum_gradients<V, Element, false, last_tile>;
    });
  });
}

}  // namespace opsmith::OPSMITH_TARGET
