#pragma once

// DLRM's interaction, a sample at a time. Its features are few and short, so they are widened into
// the first-level cache, while the next sample's are prefetched, and all the arithmetic runs there.

#include <cstdint>
#include <utility>

#include "base/half.h"
#include "base/prefetch.h"
#include "kernels/dense/kernels.h"
#include "simd/loops.h"
#include "simd/math.h"

namespace opsmith::OPSMITH_TARGET {

/// A tile has three features by four vectors or features, whose twelve sums leave four registers.
inline constexpr int64_t interaction_rows = 3;

template <class V>
OPSMITH_INLINE void widen_feature(const std::byte* from, DType dtype, int64_t count, float* to) {
  with_float_type(dtype, [&]<class T>(T) OPSMITH_INLINE_LAMBDA {
    simd::for_each_vector<V>(count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      V::store(to + i, V::load(reinterpret_cast<const T*>(from) + i, rest...));
    });
  });
}

template <class V>
OPSMITH_INLINE void store_feature(const float* from, int64_t count, std::byte* to, DType dtype) {
  with_float_type(dtype, [&]<class T>(T) OPSMITH_INLINE_LAMBDA {
    simd::for_each_vector<V>(count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      V::store(reinterpret_cast<T*>(to) + i, V::load(from + i), rest...);
    });
  });
}

template <class V>
OPSMITH_INLINE void widen_sample(const InteractionTask& task, int64_t sample) {
  for (int64_t f = 0; f < task.layout.features; ++f) {
    widen_feature<V>(task.features.at(sample, f), task.features.dtype(f), task.layout.width,
                     task.scratch + f * task.layout.stride);
  }
}

OPSMITH_INLINE void prefetch_feature(const FeatureRows& rows, int64_t sample, int64_t feature) {
  prefetch(rows.at(sample, feature),
           rows.dense.width * (rows.dtype(feature) == DType::float32 ? 4 : 2));
}

/// Writes the products of three features with four others, as three rows of `out`.
template <class V>
OPSMITH_INLINE void multiply_features(const float* left, const float* right,
                                      const InteractionLayout& layout, float* out) {
  const int64_t stride = layout.stride;
  auto a0 = V::splat(0.0F), a1 = a0, a2 = a0, a3 = a0;
  auto b0 = a0, b1 = a0, b2 = a0, b3 = a0, c0 = a0, c1 = a0, c2 = a0, c3 = a0;
  for (int64_t i = 0; i < layout.width; i += V::lanes()) {
    const auto a = V::load(left + i), b = V::load(left + stride + i);
    const auto c = V::load(left + 2 * stride + i);
    const auto add = [&](int column, auto& with_a, auto& with_b, auto& with_c)
                         OPSMITH_INLINE_LAMBDA {
                           const auto other = V::load(right + column * stride + i);
                           with_a = V::add_products(with_a, a, other);
                           with_b = V::add_products(with_b, b, other);
                           with_c = V::add_products(with_c, c, other);
                         };
    add(0, a0, b0, c0);
    add(1, a1, b1, c1);
    add(2, a2, b2, c2);
    add(3, a3, b3, c3);
  }
  V::store_sums(out, 4, a0, a1, a2, a3);
  V::store_sums(out + layout.pairs_stride, 4, b0, b1, b2, b3);
  V::store_sums(out + 2 * layout.pairs_stride, 4, c0, c1, c2, c3);
}

template <class V>
void interact(const InteractionTask& given) {
  const InteractionTask task = given;
  const InteractionLayout& layout = task.layout;
  const int64_t count = layout.features;
  float* const pairs = task.scratch + layout.pairs;
  float* const output = task.scratch + layout.output;
  for (int64_t sample = task.first; sample < task.last; ++sample) {
    widen_sample<V>(task, sample);
    int64_t prefetched = 0;
    for (int64_t i = 0; i + 1 < count; i += interaction_rows) {
      for (int64_t j = i + 1; j < count; j += 4) {
        if (prefetched < count) prefetch_feature(task.features, sample + 1, prefetched++);
        multiply_features<V>(task.scratch + i * layout.stride, task.scratch + j * layout.stride,
                             layout, pairs + i * layout.pairs_stride + j);
      }
    }
    // Each copy is of whole vectors, and the next one overwrites what it has put past its end.
    float* next = output;
    const auto append = [&](const float* from, int64_t length) OPSMITH_INLINE_LAMBDA {
      for (int64_t i = 0; i < length; i += V::lanes()) V::store(next + i, V::load(from + i));
      next += length;
    };
    append(task.scratch, layout.width);
    for (int64_t i = 0; i + 1 < count; ++i)
      append(pairs + i * layout.pairs_stride + i + 1, count - 1 - i);
    store_feature<V>(output, layout.outputs, task.output.at(sample), task.output.dtype);
  }
}

/// Some vectors of three features' gradients: their rows of `pairs`, times all the features.
template <class V, int... i>
OPSMITH_INLINE void sum_features(const float* pairs, const float* features,
                                 const InteractionLayout& layout, float* out,
                                 std::integer_sequence<int, i...> /*sums*/) {
  [&](auto... sums) OPSMITH_INLINE_LAMBDA {
    for (int64_t j = 0; j < layout.features; ++j, features += layout.stride) {
      ((sums = V::add_products(
            sums, simd::load_factor<V>(pairs + i % interaction_rows * layout.pairs_stride + j),
            V::load(features + i / interaction_rows * V::lanes()))),
       ...);
    }
    (V::store(out + i % interaction_rows * layout.stride + i / interaction_rows * V::lanes(), sums),
     ...);
  }((void(i), V::splat(0.0F))...);
}

template <class V>
void interact_backward(const InteractionTask& given) {
  const InteractionTask task = given;
  const InteractionLayout& layout = task.layout;
  const int64_t count = layout.features;
  float* const results = task.scratch + layout.results;
  float* const pairs = task.scratch + layout.pairs;
  float* const gradient = task.scratch + layout.output;
  for (int64_t sample = task.first; sample < task.last; ++sample) {
    widen_sample<V>(task, sample);
    widen_feature<V>(task.output.at(sample), task.output.dtype, layout.outputs, gradient);
    // The square is symmetric, and its diagonal stays zero.
    const float* next = gradient + layout.width;
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t j = i + 1; j < count; ++j)
        pairs[i * layout.pairs_stride + j] = pairs[j * layout.pairs_stride + i] = *next++;
    }
    for (int64_t i = 0; i < count; i += interaction_rows) {
      for (int64_t f = i; f < i + interaction_rows && f < count; ++f) {
        prefetch_feature(task.features, sample + 1, f);
        prefetch_feature(task.gradients, sample, f);
      }
      simd::for_each_vectors<V, 4>(
          round_up(layout.width, V::lanes()),
          [&]<int... v>(int64_t column, std::integer_sequence<int, v...>, auto...)
              OPSMITH_INLINE_LAMBDA {
                sum_features<V>(pairs + i * layout.pairs_stride, task.scratch + column, layout,
                                results + i * layout.stride + column,
                                std::make_integer_sequence<int, interaction_rows * sizeof...(v)>{});
              });
    }
    for (int64_t i = 0; i < layout.width; i += V::lanes())
      V::store(results + i, V::add(V::load(results + i), V::load(gradient + i)));
    for (int64_t f = 0; f < count; ++f) {
      store_feature<V>(results + f * layout.stride, layout.width, task.gradients.at(sample, f),
                       task.gradients.dtype(f));
    }
  }
}

}  // namespace opsmith::OPSMITH_TARGET
