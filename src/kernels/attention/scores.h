#pragma once

// The softmax of tiled attention, which sees a query's keys one block at a time.

#include <cstdint>

#include "base/half.h"
#include "kernels/attention/kernels.h"
#include "simd/exp.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

/// Scales and masks the first `count` scores of a row, and returns the largest. The rest of its
/// last vector becomes minus infinity.
template <class V>
OPSMITH_INLINE float mask_scores(float* scores, int64_t count, float scale, const auto& masked) {
  const auto nothing = V::splat(-__builtin_inff());
  const auto change = [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
    auto score = masked(V::mul(V::load(scores + i), V::splat(scale)), i, rest...);
    ((score = V::first_from(score, rest, nothing)), ...);
    V::store(scores + i, score);
    return score;
  };
  auto even = nothing, odd = nothing;
  int64_t i = 0;
  for (; i + 2 * V::lanes() <= count; i += 2 * V::lanes()) {
    even = V::max(change(i), even);
    odd = V::max(change(i + V::lanes()), odd);
  }
  if (i + V::lanes() <= count) {
    even = V::max(change(i), even);
    i += V::lanes();
  }
  if (i < count) odd = V::max(change(i, count - i), odd);
  return V::greatest(V::max(even, odd));
}

OPSMITH_INLINE int64_t keys_seen(const ScoreBlock& block, int64_t row) {
  const int64_t seen = block.first_seen + row;
  return seen < 0 ? 0 : seen < block.keys ? seen : block.keys;
}

template <class V>
void weigh_scores(const ScoreBlock& given) {
  const ScoreBlock block = given;
  // Rows go through each step together, so that one's reduction overlaps the next one's work.
  for (int64_t r = 0; r < block.rows; ++r) {
    float* scores = block.scores + r * block.stride;
    const int64_t count = keys_seen(block, r);
    const std::byte* mask = block.mask + r * block.mask_stride;
    float largest = 0;
    if (block.mask == nullptr) {
      largest = mask_scores<V>(scores, count, block.scale,
                               [](auto score, auto...) OPSMITH_INLINE_LAMBDA { return score; });
    } else if (block.mask_is_bool) {
      largest = mask_scores<V>(
          scores, count, block.scale,
          [&](auto score, int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
            const auto seen =
                V::template load_codes<8>(reinterpret_cast<const uint8_t*>(mask) + i, 0, rest...);
            return V::if_less(V::splat(0.0F), V::convert(seen), score, V::splat(-__builtin_inff()));
          });
    } else {
      largest = mask_scores<V>(
          scores, count, block.scale,
          [&](auto score, int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
            return V::add(score, V::load(reinterpret_cast<const float*>(mask) + i, rest...));
          });
    }
    const float before = block.largest[r];
    block.largest[r] = largest > before ? largest : before;
    block.shrinkage[r] = before - block.largest[r];
  }
  simd::for_each_vector<V>(block.rows, [&](int64_t r, auto... rest) OPSMITH_INLINE_LAMBDA {
    V::store(block.shrinkage + r,
             simd::exp_of_nonpositive<V>(V::load(block.shrinkage + r, rest...)), rest...);
  });
  for (int64_t r = 0; r < block.rows; ++r) {
    float* scores = block.scores + r * block.stride;
    const auto largest = V::splat(block.largest[r]);
    auto total = V::splat(0.0F);
    int64_t i = 0;
    for (const int64_t count = keys_seen(block, r); i < count; i += V::lanes()) {
      const auto weight = simd::softmax_weight<V>(V::sub(V::load(scores + i), largest));
      V::store(scores + i, weight);
      total = V::add(total, weight);
    }
    for (; i < block.keys; i += V::lanes()) V::store(scores + i, V::splat(0.0F));
    block.totals[r] = block.totals[r] * block.shrinkage[r] + V::sum(total);
  }
}

template <class V>
void scale_rows(const float* from, int64_t from_stride, const float* factors, const Rows& given) {
  const Rows to = given;
  with_float_type(to.dtype, [&]<class T>(T) {
    for (int64_t r = 0; r < to.count; ++r, from += from_stride) {
      const auto factor = V::splat(factors[r]);
      simd::for_each_vector<V>(to.width, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
        V::store(to.at<T>(r) + i, V::mul(V::load(from + i), factor), rest...);
      });
    }
  });
}

}  // namespace opsmith::OPSMITH_TARGET
