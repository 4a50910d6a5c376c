#pragma once

// Attention of a few queries to cached tokens. Each key and value is loaded once for up to four
// of the queries that share it, while the next run of tokens is prefetched at the same pace.

#include <cstdint>
#include <utility>

#include "base/half.h"
#include "base/prefetch.h"
#include "kernels/attention/kernels.h"
#include "simd/exp.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

/// One head's tokens of a run, and a few of its queries.
template <class T>
struct HeadRun {
  const std::byte* data;
  int64_t count;
  int64_t stride;
  int64_t width;
  int64_t first_query;
  int64_t first_token;
  const std::byte* ahead;  ///< As many bytes from here on are to be prefetched.

  OPSMITH_INLINE const T* token(int64_t t) const {
    return reinterpret_cast<const T*>(data + t * stride);
  }
};

/// Calls `body(run, queries)`, where `queries` is a sequence of 4, 2 or 1 numbers, up to `most`.
template <class T, int most>
OPSMITH_INLINE void for_each_head_run(const CachedTokens cached, const auto& body) {
  int64_t first_token = 0;
  for (int64_t r = 0; r < cached.run_count; first_token += cached.runs[r++].count) {
    const int64_t count = cached.runs[r].count;
    for (int64_t head = 0; head < cached.heads; ++head) {
      HeadRun<T> run{cached.runs[r].data + head * cached.head_stride,
                     count,
                     cached.token_stride,
                     cached.width,
                     head * cached.group,
                     first_token,
                     cached.runs[r + 1].data + head * count * cached.width * sizeof(T)};
      const int64_t end = run.first_query + cached.group;
      if constexpr (most >= 4) {
        for (; run.first_query + 4 <= end; run.first_query += 4)
          body(run, std::make_integer_sequence<int, 4>{});
      }
      for (; run.first_query + 2 <= end; run.first_query += 2)
        body(run, std::make_integer_sequence<int, 2>{});
      if (run.first_query < end) body(run, std::make_integer_sequence<int, 1>{});
    }
  }
}

template <class V, class T, int... q>
void score_run(const HeadRun<T> run, const float* queries, float* scores,
               std::integer_sequence<int, q...> /*queries*/) {
  queries += run.first_query * run.width;
  scores += run.first_query * part_tokens + run.first_token;
  const int64_t row_bytes = run.width * sizeof(T);
  const auto with_sums = [](const auto& body)
                             OPSMITH_INLINE_LAMBDA { body((void(q), V::splat(0.0F))...); };
  // Four tokens share the loads of the queries, and the shuffles that sum their lanes.
  for (int64_t t = 0; t < run.count; t += 4) {
    const int64_t count = run.count - t < 4 ? run.count - t : 4;
    const T* keys[4];
    for (int64_t j = 0; j < 4; ++j) keys[j] = run.token(t + (j < count) * j);
    const std::byte* ahead = run.ahead + t * row_bytes;
    with_sums([&](auto... a) OPSMITH_INLINE_LAMBDA {
      with_sums([&](auto... b) OPSMITH_INLINE_LAMBDA {
        with_sums([&](auto... c) OPSMITH_INLINE_LAMBDA {
          with_sums([&](auto... d) OPSMITH_INLINE_LAMBDA {
            simd::for_each_vector<V>(run.width, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
              for (int64_t line = 0; line < 4 * V::lanes() * int64_t{sizeof(T)}; line += cache_line)
                __builtin_prefetch(ahead + 4 * i * sizeof(T) + line, 0, 2);
              const auto add = [&](const T* key, auto&... sums) OPSMITH_INLINE_LAMBDA {
                const auto part = V::load(key + i, rest...);
                const auto query = [&](int number) OPSMITH_INLINE_LAMBDA {
                  return V::load(queries + number * run.width + i, rest...);
                };
                ((sums = V::fma(part, query(q), sums)), ...);
              };
              add(keys[0], a...);
              add(keys[1], b...);
              add(keys[2], c...);
              add(keys[3], d...);
            });
            (V::store_sums(scores + q * part_tokens + t, count, a, b, c, d), ...);
          });
        });
      });
    });
  }
}

/// Sum number i is vector i % vectors, from `column` on, of query i / vectors.
template <class V, int vectors, class T, int... i>
OPSMITH_INLINE void add_columns(const HeadRun<T>& run, int64_t column, const float* scores,
                                float* totals, std::integer_sequence<int, i...> /*sums*/,
                                auto... rest) {
  const auto total = [&](int number) OPSMITH_INLINE_LAMBDA {
    return totals + number / vectors * run.width + column + number % vectors * V::lanes();
  };
  const int64_t bytes = vectors * V::lanes() * sizeof(T);
  const std::byte* ahead = run.ahead + column * run.count * sizeof(T);
  [&](auto... sums) OPSMITH_INLINE_LAMBDA {
    for (int64_t t = 0; t < run.count; ++t) {
      for (int64_t line = 0; line < bytes; line += cache_line)
        __builtin_prefetch(ahead + t * bytes + line, 0, 2);
      ((sums = V::fma(V::load(run.token(t) + column + i % vectors * V::lanes(), rest...),
                      V::splat(scores[i / vectors * part_tokens + t]), sums)),
       ...);
    }
    (V::store(total(i), sums, rest...), ...);
  }(V::load(total(i), rest...)...);
}

template <class V, class T, int... q>
void add_run(const HeadRun<T> run, const float* scores, float* sums,
             std::integer_sequence<int, q...> queries) {
  scores += run.first_query * part_tokens + run.first_token;
  sums += run.first_query * run.width;
  constexpr int vectors = sizeof...(q) == 4 ? V::registers / 8 : 4;
  int64_t column = 0;
  for (; column + vectors * V::lanes() <= run.width; column += vectors * V::lanes()) {
    add_columns<V, vectors>(run, column, scores, sums,
                            std::make_integer_sequence<int, vectors * sizeof...(q)>{});
  }
  for (; column < run.width; column += V::lanes()) {
    add_columns<V, 1>(run, column, scores, sums, queries,
                      run.width - column < V::lanes() ? run.width - column : V::lanes());
  }
}

template <class V>
void score(const CachedTokens& keys, const float* queries, float* scores) {
  with_float_type(keys.dtype, [&]<class T>(T) {
    for_each_head_run<T, V::registers / 8>(
        keys, [&](const auto& run, auto few)
                  OPSMITH_INLINE_LAMBDA { score_run<V>(run, queries, scores, few); });
  });
}

template <class V>
void add_values(const CachedTokens& values, const float* scores, float* sums) {
  with_float_type(values.dtype, [&]<class T>(T) {
    for_each_head_run<T, 4>(values, [&](const auto& run, auto few) OPSMITH_INLINE_LAMBDA {
      add_run<V>(run, scores, sums, few);
    });
  });
}

template <class V>
void exponentiate(float* scores, int64_t count, float& greatest, float& total) {
  for (int64_t t = count; t % V::lanes() != 0; ++t) scores[t] = -__builtin_inff();
  // Finite, so that scores of minus infinity weigh nothing even if there are no others.
  auto highest = V::splat(-__FLT_MAX__);
  for (int64_t t = 0; t < count; t += V::lanes()) highest = V::max(V::load(scores + t), highest);
  greatest = V::greatest(highest);
  highest = V::splat(greatest);
  auto sum = V::splat(0.0F);
  for (int64_t t = 0; t < count; t += V::lanes()) {
    const auto weight = simd::exp_of_nonpositive<V>(V::sub(V::load(scores + t), highest));
    V::store(scores + t, weight);
    sum = V::add(sum, weight);
  }
  total = V::sum(sum);
}

}  // namespace opsmith::OPSMITH_TARGET
