#pragma once

#include <cstdint>

#include "base/half.h"
#include "base/prefetch.h"
#include "kernels/embedding/kernels.h"
#include "kernels/embedding/row_sum.h"

namespace opsmith::OPSMITH_TARGET {

/// The occurrences' rows of the incoming gradient, as terms for `sum_tile`.
template <class V, class Element, bool clip>
struct GradientTerms {
  Occurrences occurrences;
  int64_t distance;

  OPSMITH_INLINE void prefetch_ahead(int64_t i, int64_t column, int64_t columns) const {
    prefetch(later_row(i) + column, columns * sizeof(Element));
  }
  OPSMITH_INLINE const Element* later_row(int64_t i) const {
    return row(i + distance < occurrences.count ? i + distance : i);
  }
  template <class Add>
  OPSMITH_INLINE void visit(int64_t i, int64_t column, const Add& add) const {
    const Element* values = row(i) + column;
    const float limit = occurrences.max_gradient;
    const auto load = [&](int64_t offset, auto... count) OPSMITH_INLINE_LAMBDA {
      const auto value = V::load(values + offset, count...);
      return clip ? V::clamp(value, V::splat(-limit), V::splat(limit)) : value;
    };
    add(load, V::splat(occurrences.source(i).scale));
  }
  OPSMITH_INLINE const Element* row(int64_t i) const {
    return reinterpret_cast<const Element*>(occurrences.source(i).gradient);
  }
};

/// Writes to `out` columns [column, end_column) of the sum of occurrences [begin, end).
using GradientTile = void (*)(const Occurrences&, int64_t distance, int64_t begin, int64_t end,
                              int64_t column, int64_t end_column, float* out);

template <class V, class Element, bool clip, int vectors>
void sum_gradient_tile(const Occurrences& occurrences, int64_t distance, int64_t begin, int64_t end,
                       int64_t column, int64_t end_column, float* out) {
  const GradientTerms<V, Element, clip> terms{occurrences, distance};
  sum_tile<V, vectors>(terms, begin, end, column, end_column,
                       [&](const auto& for_each) OPSMITH_INLINE_LAMBDA {
                         for_each([&](auto sum, int64_t at, auto... count)
                                      OPSMITH_INLINE_LAMBDA { V::store(out + at, sum, count...); });
                       });
}

/// Sums rows of the gradient. It calls each tile through a pointer, which keeps the gradient's type
/// and width from multiplying with the weights' type and the optimizer.
template <class V>
class GradientSummer {
 public:
  [[gnu::noinline]] GradientSummer(const Occurrences& occurrences, int64_t width, int64_t distance)
      : occurrences_(occurrences),
        width_(width),
        distance_(distance),
        whole_(tile_for(tile_width<V>())),
        last_(tile_for(width)) {
    const int64_t bytes = width * (occurrences.dtype == DType::float32 ? 4 : 2);
    for (int64_t i = 0; i < distance && i < occurrences.count; ++i)
      prefetch(occurrences.source(i).gradient, bytes);
  }

  OPSMITH_INLINE void sum(int64_t begin, int64_t end, float* out) const {
    int64_t column = 0;
    for (; column + tile_width<V>() < width_; column += tile_width<V>())
      whole_(occurrences_, distance_, begin, end, column, column + tile_width<V>(), out);
    last_(occurrences_, distance_, begin, end, column, width_, out);
  }

 private:
  GradientTile tile_for(int64_t width) const {
    return with_float_type(occurrences_.dtype, [&]<class Element>(Element) {
      return with_last_tile<V>(width, [&]<int vectors>() -> GradientTile {
        return occurrences_.clipped() ? sum_gradient_tile<V, Element, true, vectors>
                                      : sum_gradient_tile<V, Element, false, vectors>;
      });
    });
  }

  const Occurrences& occurrences_;
  int64_t width_;
  int64_t distance_;
  GradientTile whole_;
  GradientTile last_;
};

template <class V>
void sum_all_gradients(const Occurrences& occurrences, int64_t width, float* out) {
  GradientSummer<V>(occurrences, width, prefetch_distance(4 * width))
      .sum(0, occurrences.count, out);
}

}  // namespace opsmith::OPSMITH_TARGET
