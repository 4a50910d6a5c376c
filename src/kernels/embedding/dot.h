#pragma once

#include <cstdint>

#include "base/half.h"
#include "base/prefetch.h"
#include "kernels/embedding/kernels.h"
#include "kernels/embedding/pool.h"
#include "kernels/serving/decoders.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

template <class V>
void clip_row(const Rows& gradient, int64_t row, float max_gradient, float* out) {
  with_float_type(gradient.dtype, [&]<class Element>(Element) {
    const Element* from = gradient.at<Element>(row);
    simd::for_each_vector<V>(gradient.width, [&](int64_t d, auto... rest) {
      const auto value = V::load(from + d, rest...);
      V::store(out + d, V::clamp(value, V::splat(-max_gradient), V::splat(max_gradient)), rest...);
    });
  });
}

template <class V>
void dot(const Rows& table, const Bags& bags, const Rows& gradient, float max_gradient,
         RowScratch scratch, float* out) {
  with_float_type(table.dtype, [&]<class Element>(Element) {
    const BagTerms<V, FloatDecoder<V, Element>> terms(table, {}, bags);
    const int64_t width = table.width;
    for (int64_t bag = bags.first; bag < bags.last; ++bag) {
      const int64_t begin = bags.start(bag);
      const int64_t end = bags.start(bag + 1);
      if (begin == end) continue;
      clip_row<V>(gradient, bag - bags.first, max_gradient, scratch.values);
      const float bag_scale = bags.bag_scale(end - begin);
      for (int64_t i = begin; i < end; ++i) {
        terms.prefetch_ahead(i, 0, width);
        out[i] = 0;
        terms.visit(i, 0, [&](const auto& load, auto scale) {
          out[i] =
              bag_scale *
              simd::sum_of_products<V>(
                  width, [&](int64_t d, auto... rest) { return V::mul(load(d, rest...), scale); },
                  [&](int64_t d, auto... rest) { return V::load(scratch.values + d, rest...); });
        });
      }
    }
  });
}

}  // namespace opsmith::OPSMITH_TARGET
