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

  OPSMITH_INLINE void prefetch_ahead(int64_t i, int64_t column, int64_t columns) const {
    prefetch(row(i + distance < occurrences.count ? i + distance : i) + column,
             columns * sizeof(Element));
  }
  template <class Add>
  OPSMITH_INLINE void visit(int64_t i, const Add& add) const {
    const Element* values = row(i);
    const float limit = occurrences.max_gradient;
    const auto load = [&](int64_t column, auto... count) OPSMITH_INLINE_LAMBDA {
      const auto value = V::load(values + column, count...);
      return clip ? V::clamp(value, V::splat(-limit), V::splat(limit)) : value;
    };
    add(load, V::splat(occurrences.source(i).scale));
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
