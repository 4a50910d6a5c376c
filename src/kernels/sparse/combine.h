#pragma once

#include "base/half.h"
#include "kernels/sparse/kernels.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

template <class V, class Element>
void combine_elements(const Combination& task) {
  const auto* a = reinterpret_cast<const Element*>(task.a);
  const auto* b = reinterpret_cast<const Element*>(task.b);
  const auto* c = reinterpret_cast<const Element*>(task.c);
  auto* out = reinterpret_cast<Element*>(task.out);
  const auto with = [&](const auto& finish) OPSMITH_INLINE_LAMBDA {
    simd::for_each_vector<V>(task.count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      V::store(out + i, finish(V::load(a + i, rest...), i, rest...), rest...);
    });
  };
  if (b == nullptr) {
    return with([&](auto x, auto...) OPSMITH_INLINE_LAMBDA {
      return task.multiplies ? V::mul(x, V::splat(0.0F)) : V::add(x, V::splat(0.0F));
    });
  }
  if (task.multiplies) {
    return with([&](auto x, int64_t i, auto... rest)
                    OPSMITH_INLINE_LAMBDA { return V::mul(x, V::load(b + i, rest...)); });
  }
  with([&](auto x, int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
    const auto sum = V::add(x, V::load(b + i, rest...));
    return c == nullptr ? sum : V::add(sum, V::load(c + i, rest...));
  });
}

template <class V>
void combine(DType dtype, const Combination& task) {
  with_float_type(dtype, [&]<class Element>(Element) { combine_elements<V, Element>(task); });
}

}  // namespace opsmith::OPSMITH_TARGET
