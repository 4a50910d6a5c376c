#pragma once

// Softmax down the columns of one segment, whose rows are contiguous and follow one another.

#include <type_traits>

#include "base/half.h"
#include "kernels/sparse/kernels.h"
#include "simd/exp.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

/// Calls `body(walk, across)` for each set of columns that is normalised together. `walk(step)`
/// calls `step(position, count...)` for each of its vectors, and `across(reduce, vector)` finishes
/// a reduction. Lanes hold columns, unless there is only one: they then hold rows.
template <class V>
OPSMITH_INLINE void for_each_strip(int64_t rows, int64_t width, const auto& body) {
  if (width == 1) {
    return body([&](const auto& step)
                    OPSMITH_INLINE_LAMBDA { simd::for_each_vector<V>(rows, step); },
                [](const auto& reduce, auto lanes)
                    OPSMITH_INLINE_LAMBDA { return V::splat(reduce(lanes)); });
  }
  simd::for_each_vector<V>(width, [&](int64_t column, auto... rest) OPSMITH_INLINE_LAMBDA {
    body(
        [&](const auto& step) OPSMITH_INLINE_LAMBDA {
          for (int64_t row = 0; row < rows; ++row) step(row * width + column, rest...);
        },
        [](const auto&, auto lanes) OPSMITH_INLINE_LAMBDA { return lanes; });
  });
}

template <class V, class Element>
void normalise_columns(const Element* values, int64_t rows, int64_t width, Element* out) {
  constexpr float nothing = -__builtin_inff();
  const auto load = [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
    auto loaded = V::load(values + i, rest...);
    ((loaded = V::first_from(loaded, rest, V::splat(nothing))), ...);
    return loaded;
  };
  for_each_strip<V>(rows, width, [&](const auto& walk, const auto& across) OPSMITH_INLINE_LAMBDA {
    auto peak = V::splat(nothing), sum = V::splat(0.0F);
    walk([&](auto... at) OPSMITH_INLINE_LAMBDA { peak = V::max(load(at...), peak); });
    peak = across([](auto lanes) OPSMITH_INLINE_LAMBDA { return V::greatest(lanes); }, peak);
    const auto weight = [&](auto... at) OPSMITH_INLINE_LAMBDA {
      return simd::exp_of_nonpositive<V>(V::sub(load(at...), peak));
    };
    // A 16-bit output cannot hold the weights meanwhile, so they are then computed twice.
    constexpr bool kept = std::is_same_v<Element, float>;
    walk([&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      const auto term = weight(i, rest...);
      if constexpr (kept) V::store(out + i, term, rest...);
      sum = V::add(sum, term);
    });
    sum = across([](auto lanes) OPSMITH_INLINE_LAMBDA { return V::sum(lanes); }, sum);
    const auto scale = V::div(V::splat(1.0F), sum);
    walk([&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      V::store(out + i, V::mul(kept ? V::load(out + i, rest...) : weight(i, rest...), scale),
               rest...);
    });
  });
}

template <class V, class Element>
void normalise_columns_backward(const Element* gradient, const Element* weights, int64_t rows,
                                int64_t width, Element* out) {
  for_each_strip<V>(rows, width, [&](const auto& walk, const auto& across) OPSMITH_INLINE_LAMBDA {
    auto mean = V::splat(0.0F);
    walk([&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      mean = V::fma(V::load(gradient + i, rest...), V::load(weights + i, rest...), mean);
    });
    mean = across([](auto lanes) OPSMITH_INLINE_LAMBDA { return V::sum(lanes); }, mean);
    walk([&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      const auto centred = V::sub(V::load(gradient + i, rest...), mean);
      V::store(out + i, V::mul(centred, V::load(weights + i, rest...)), rest...);
    });
  });
}

template <class V>
void column_softmax(const Rows& values, const std::byte* gradient, std::byte* out) {
  with_float_type(values.dtype, [&]<class Element>(Element) {
    auto* result = reinterpret_cast<Element*>(out);
    if (gradient == nullptr)
      return normalise_columns<V>(values.at<Element>(0), values.count, values.width, result);
    normalise_columns_backward<V>(reinterpret_cast<const Element*>(gradient), values.at<Element>(0),
                                  values.count, values.width, result);
  });
}

}  // namespace opsmith::OPSMITH_TARGET
