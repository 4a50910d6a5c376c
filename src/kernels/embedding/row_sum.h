#pragma once

// The weighted sum of scattered rows, held in registers. Pooling sums table rows with it, and
// the update sums gradient rows.

#include <cstdint>
#include <type_traits>
#include <utility>

#include "base/arithmetic.h"
#include "base/inline.h"

namespace opsmith::OPSMITH_TARGET {

// Eight sums leave room for a scale, a loaded value and two bounds in sixteen registers. Each
// size of tile is compiled, which for scalars, with their branching conversions, is slow.
template <class V>
inline constexpr int tile_vectors = V::lanes() == 1 ? 4 : 8;

/// Calls `body` with a constant: how many vectors the last tile of a row holds, or 0 for a row
/// narrower than one vector.
template <class V, int vectors = tile_vectors<V>, class Body>
OPSMITH_INLINE auto with_last_tile(int64_t width, const Body& body) {
  if constexpr (vectors > 0) {
    if (width < V::lanes() || (divide_up(width, V::lanes()) - 1) % tile_vectors<V> + 1 != vectors) {
      return with_last_tile<V, vectors - 1>(width, body);
    }
  }
  return body(std::integral_constant<int, vectors>{});
}

// Sums the vectors that start at `column`, except that the last starts at `last_column`.
template <class V, class Terms, class Finish, int... index, class... Count>
OPSMITH_INLINE void sum_tile(const Terms& terms, int64_t begin, int64_t end, int64_t column,
                             int64_t last_column, const Finish& finish,
                             std::integer_sequence<int, index...> /*vectors*/, Count... count) {
  constexpr int vectors = sizeof...(index);
  const auto column_of = [&](int i) OPSMITH_INLINE_LAMBDA {
    return i == vectors - 1 ? last_column : column + i * V::lanes();
  };
  // The sums are a parameter pack because scalable vectors cannot form an array.
  [&](auto... sums) OPSMITH_INLINE_LAMBDA {
    for (int64_t i = begin; i < end; ++i) {
      terms.prefetch_ahead(i, column, vectors * V::lanes());
      terms.visit(i, [&](const auto& load, auto scale) OPSMITH_INLINE_LAMBDA {
        ((sums = V::fma(load(column_of(index), count...), scale, sums)), ...);
      });
    }
    finish([&](const auto& store)
               OPSMITH_INLINE_LAMBDA { (store(sums, column_of(index), count...), ...); });
  }((void(index), V::splat(0.0F))...);
}

/// Sums terms [begin, end) over `width` columns. `last_tile` comes from `with_last_tile`.
///
/// Unless term i is skipped, `terms.visit(i, add)` calls `add(load, scale)`, where
/// `load(column, count...)` gives a vector of its row. `terms.prefetch_ahead(i, column, columns)`
/// prefetches that part of a later term. For each tile,
/// `finish(for_each)` runs, and `for_each(store)` calls `store(sum, column, count...)` per vector.
template <class V, int last_tile, class Terms, class Finish>
OPSMITH_INLINE void sum_rows(const Terms& terms, int64_t begin, int64_t end, int64_t width,
                             const Finish& finish) {
  if constexpr (last_tile == 0) {
    sum_tile<V>(terms, begin, end, 0, 0, finish, std::integer_sequence<int, 0>{}, width);
  } else {
    const int64_t tile_width = tile_vectors<V> * V::lanes();
    int64_t column = 0;
    for (; column + tile_width < width; column += tile_width) {
      sum_tile<V>(terms, begin, end, column, column + tile_width - V::lanes(), finish,
                  std::make_integer_sequence<int, tile_vectors<V>>{});
    }
    // The last vector overlaps its neighbour instead of being masked: both store the same sums.
    sum_tile<V>(terms, begin, end, column, width - V::lanes(), finish,
                std::make_integer_sequence<int, last_tile>{});
  }
}

}  // namespace opsmith::OPSMITH_TARGET
