#pragma once

// Attention to a generator's cache. Queries times keys, and weights times values, are the same
// small product: a few rows of floats, times rows of the cache that are widened as they are loaded.
// So one new token and a chunk of a prompt take the same steps, and get the same bits.

#include <cstdint>
#include <type_traits>
#include <utility>

#include "base/half.h"
#include "base/prefetch.h"
#include "kernels/attention/attention.h"
#include "kernels/attention/kernels.h"
#include "simd/activations.h"
#include "simd/bytes.h"

namespace opsmith::OPSMITH_TARGET {

OPSMITH_INLINE void with_cached_type(DType dtype, const auto& body) {
  if (dtype == DType::float32) return body(float{});
  if (dtype == DType::float16) return body(Float16{});
  body(uint8_t{});
}

template <class V, class T>
OPSMITH_INLINE auto load_cached(const T* from, auto... rest) {
  if constexpr (std::is_same_v<T, uint8_t>)
    return V::sub(V::convert(V::template load_codes<8>(from, 0, rest...)), V::splat(128.0F));
  else
    return V::load(from, rest...);
}

/// Stores `count` values, `stride` elements apart, and returns their scale.
template <class V, class T>
OPSMITH_INLINE float store_cached(const float* values, int64_t count, T* to, int64_t stride) {
  float scale = 1, factor = 1;
  if constexpr (std::is_same_v<T, uint8_t>) {
    auto largest = V::splat(0.0F), poison = V::splat(0.0F);
    simd::for_each_vector<V>(count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      const auto x = V::load(values + i, rest...);
      largest = V::max(simd::abs<V>(x), largest);
      poison = V::add(poison, V::sub(x, x));
    });
    const float size = V::greatest(largest);
    scale = size * (1.0F / 127) + V::sum(poison);
    factor = size > 0x1p-120F ? 127 / size : 0;
  }
  simd::for_each_vector<V>(count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
    const auto x = V::load(values + i, rest...);
    T lanes[simd::max_lanes];
    if constexpr (std::is_same_v<T, uint8_t>) {
      simd::store_low_bytes<V>(
          reinterpret_cast<std::byte*>(lanes),
          V::add_bits(V::round(V::mul(x, V::splat(factor))), V::splat_bits(128)));
    } else if constexpr (std::is_same_v<T, Float16>) {
      // What float16 cannot hold becomes NaN, which reaches the logits and is reported. An infinite
      // key could just lose all its weight, in silence. This product overflows from 2^16 on.
      const auto raised = V::mul(x, V::splat(0x1p112F));
      V::store(lanes, V::add(V::clamp(x, V::splat(-65504.0F), V::splat(65504.0F)),
                             V::sub(raised, raised)));
    } else {
      V::store(lanes, x);
    }
    const int64_t some = sizeof...(rest) == 0 ? V::lanes() : count - i;
    for (int64_t lane = 0; lane < some; ++lane) to[(i + lane) * stride] = lanes[lane];
  });
  return scale;
}

template <class V>
void cache_token(const CachedHead& head, int64_t position, const float* key, const float* value) {
  std::byte* const block = head.block_of(position);
  const int64_t place = position % block_tokens;
  with_cached_type(head.dtype, [&]<class T>(T) {
    const float key_scale =
        store_cached<V>(key, head.key_width, reinterpret_cast<T*>(block) + place, block_tokens);
    const float value_scale =
        store_cached<V>(value, head.value_width,
                        reinterpret_cast<T*>(block + head.values_at) + place * head.value_width, 1);
    if constexpr (std::is_same_v<T, uint8_t>) {
      auto* scales = reinterpret_cast<float*>(block + head.scales_at) + place;
      scales[0] = key_scale;
      scales[block_tokens] = value_scale;
    }
  });
}

/// Calls `body(first row, rows as a constant)` for tiles that cover the rows.
OPSMITH_INLINE void for_each_row_tile(int64_t rows, const auto& body) {
  int64_t row = 0;
  for (; rows - row >= 6 && rows - row != 8; row += 6) body(row, simd::Constant<6>{});
  for (; rows - row >= 4; row += 4) body(row, simd::Constant<4>{});
  if (rows - row == 3) body(row, simd::Constant<3>{});
  if (rows - row == 2) body(row, simd::Constant<2>{});
  if (rows - row == 1) body(row, simd::Constant<1>{});
}

/// Some rows of floats, times some rows of the cache. Strides are in elements.
template <class T>
struct CachedProduct {
  const float* left;
  int64_t left_stride;
  const T* right;
  int64_t right_stride;
  int64_t steps;
  const std::byte* ahead;  ///< What lies as far from it as `right` has moved is prefetched.
};

/// Sum number i is vector i % vectors of row i / vectors.
template <class V, int vectors, class T, int... i>
OPSMITH_INLINE void add_cached_products(const CachedProduct<T>& product,
                                        std::integer_sequence<int, i...> /*numbers*/,
                                        const auto& load, auto&... sums) {
  const T* right = product.right;
  const std::byte* ahead = product.ahead;
  for (int64_t step = 0; step < product.steps; ++step) {
    for (int64_t line = 0; line < vectors * V::lanes() * int64_t{sizeof(T)}; line += cache_line)
      __builtin_prefetch(ahead + line);
    ((sums = V::add_products(
          sums, simd::load_factor<V>(product.left + i / vectors * product.left_stride + step),
          load(right + i % vectors * V::lanes()))),
     ...);
    right += product.right_stride;
    ahead += product.right_stride * sizeof(T);
  }
}

template <class V, class T>
class PartAttender {
  static constexpr bool has_scales = std::is_same_v<T, uint8_t>;
  static constexpr int most_vectors = V::registers / 8;
  static constexpr int key_vectors =
      most_vectors * V::lanes() <= block_tokens ? most_vectors : block_tokens / V::lanes();

 public:
  OPSMITH_INLINE explicit PartAttender(const PartOfHead& part)
      : part_(part), head_(part.head), result_size_(part.head.value_width + 2) {}

  OPSMITH_INLINE void attend() const {
    const KeyRange all = seen_by(0, part_.rows);
    for (int64_t key = all.first / block_tokens * block_tokens; key < all.end;
         key += block_tokens) {
      const std::byte* next = key + block_tokens < all.end
                                  ? head_.block_of(key + block_tokens)
                                  : head_.block_of(all.first) + head_.values_at;
      for_each_row_tile(part_.rows, [&](int64_t row, auto rows) OPSMITH_INLINE_LAMBDA {
        const KeyRange seen = seen_by(row, rows);
        if (key < seen.end && key + block_tokens > seen.first) score<rows>(row, key, next);
      });
    }
    for_each_row_tile(part_.rows, [&](int64_t row, auto rows) OPSMITH_INLINE_LAMBDA {
      const KeyRange seen = seen_by(row, rows);
      for (int64_t r = row; r < row + rows; ++r) weigh(r, seen);
      int64_t column = 0;
      for (; column + most_vectors * V::lanes() <= head_.value_width;
           column += most_vectors * V::lanes())
        add_values<rows, most_vectors>(row, seen, column);
      for (; column < head_.value_width; column += V::lanes()) {
        const int64_t rest = head_.value_width - column;
        add_values<rows, 1>(row, seen, column, rest < V::lanes() ? rest : V::lanes());
      }
    });
  }

 private:
  /// The keys of the part that any of these rows sees.
  OPSMITH_INLINE KeyRange seen_by(int64_t row, int64_t rows) const {
    const int64_t first = part_.seen[row].first, end = part_.seen[row + rows - 1].end;
    const int64_t limit = part_.first_key + part_tokens;
    const int64_t start = first < part_.first_key ? part_.first_key : first < limit ? first : limit;
    return {start, end < start ? start : end < limit ? end : limit};
  }
  OPSMITH_INLINE float* score_of(int64_t row, int64_t key) const {
    return part_.scores + row * part_tokens + (key - part_.first_key);
  }
  OPSMITH_INLINE const float* scale_of(int64_t key, bool of_value) const {
    return reinterpret_cast<const float*>(head_.block_of(key) + head_.scales_at) +
           (of_value ? block_tokens : 0) + key % block_tokens;
  }

  template <int rows>
  [[gnu::noinline]] void score(int64_t row, int64_t key, const std::byte* next) const {
    const T* keys = reinterpret_cast<const T*>(head_.block_of(key));
    [&]<int... i>(std::integer_sequence<int, i...> numbers) OPSMITH_INLINE_LAMBDA {
      for (int64_t token = 0; token < block_tokens; token += key_vectors * V::lanes()) {
        [&](auto... sums) OPSMITH_INLINE_LAMBDA {
          add_cached_products<V, key_vectors, T>(
              {part_.queries + row * head_.key_width, head_.key_width, keys + token, block_tokens,
               head_.key_width, next + token * sizeof(T)},
              numbers, [](const T* from) OPSMITH_INLINE_LAMBDA { return load_cached<V>(from); },
              sums...);
          const auto store = [&](int number, auto sum) OPSMITH_INLINE_LAMBDA {
            const int64_t own = key + token + number % key_vectors * V::lanes();
            if constexpr (has_scales) sum = V::mul(sum, V::load(scale_of(own, false)));
            V::store(score_of(row + number / key_vectors, own), sum);
          };
          (store(i, sums), ...);
        }((void(i), V::splat(0.0F))...);
      }
    }(std::make_integer_sequence<int, rows * key_vectors>{});
  }

  /// Turns a row's scores into weights, with zeros for what only the rest of its tile sees. A score
  /// stays in the lane that its position gives it, so the total is always summed in one order.
  [[gnu::noinline]] void weigh(int64_t row, KeyRange of_tile) const {
    const KeyRange seen = seen_by(row, 1);
    const int64_t first = of_tile.first / V::lanes() * V::lanes();
    float* const scores = score_of(row, first);
    if (part_.soft_cap != 0) {
      for (int64_t i = 0; i < seen.end - first; i += V::lanes()) {
        const auto ratio = V::mul(V::load(scores + i), V::splat(1 / part_.soft_cap));
        V::store(scores + i, V::mul(simd::tanh<V>(ratio), V::splat(part_.soft_cap)));
      }
    }
    for (int64_t key = first; key < seen.first && key < of_tile.end; ++key)
      scores[key - first] = -__builtin_inff();
    for (int64_t key = seen.end; key < of_tile.end; ++key) scores[key - first] = -__builtin_inff();
    float* const result = part_.results + row * result_size_ + head_.value_width;
    exponentiate<V>(scores, of_tile.end - first, result[0], result[1]);
    if constexpr (has_scales) {
      for (int64_t key = first; key < of_tile.end; key += V::lanes()) {
        V::store(scores + key - first,
                 V::mul(V::load(scores + key - first), V::load(scale_of(key, true))));
      }
    }
  }

  template <int rows, int vectors>
  [[gnu::noinline]] void add_values(int64_t row, KeyRange seen, int64_t column,
                                    auto... rest) const {
    const int64_t width = head_.value_width;
    [&]<int... i>(std::integer_sequence<int, i...> numbers) OPSMITH_INLINE_LAMBDA {
      [&](auto... sums) OPSMITH_INLINE_LAMBDA {
        for (int64_t key = seen.first, end = 0; key < seen.end; key = end) {
          end = (key / block_tokens + 1) * block_tokens;
          const std::byte* next =
              end < seen.end ? head_.block_of(end) + head_.values_at : part_.then;
          const T* values = reinterpret_cast<const T*>(head_.block_of(key) + head_.values_at);
          add_cached_products<V, vectors, T>(
              {score_of(row, key), part_tokens, values + key % block_tokens * width + column, width,
               (end < seen.end ? end : seen.end) - key, next + column * sizeof(T)},
              numbers,
              [&](const T* from) OPSMITH_INLINE_LAMBDA { return load_cached<V>(from, rest...); },
              sums...);
        }
        (V::store(
             part_.results + (row + i / vectors) * result_size_ + column + i % vectors * V::lanes(),
             sums, rest...),
         ...);
      }((void(i), V::splat(0.0F))...);
    }(std::make_integer_sequence<int, rows * vectors>{});
  }

  const PartOfHead part_;
  const CachedHead head_;
  const int64_t result_size_;
};

template <class V>
void attend_to_part(const PartOfHead& part) {
  with_cached_type(part.head.dtype, [&]<class T>(T) { PartAttender<V, T>(part).attend(); });
}

template <class V>
void mix_rows(const float* a, float a_factor, const float* b, float b_factor, int64_t count,
              float* to) {
  simd::for_each_vector<V>(count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
    V::store(to + i,
             V::fma(V::load(b + i, rest...), V::splat(b_factor),
                    V::mul(V::load(a + i, rest...), V::splat(a_factor))),
             rest...);
  });
}

}  // namespace opsmith::OPSMITH_TARGET
