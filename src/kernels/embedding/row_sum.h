#pragma once

// The weighted sum of scattered rows, a tile of columns at a time, held in registers. Pooling sums
// table rows with it, and the update sums gradient rows.

#include <cstdint>
#include <utility>

#include "base/arithmetic.h"
#include "base/inline.h"

namespace opsmith::OPSMITH_TARGET {

// Eight sums leave room for a scale, a loaded value and two bounds in sixteen registers. Each
// size of tile is compiled, which for scalars, with their branching conversions, is slow.
template <class V>
inline constexpr int tile_vectors = V::lanes() == 1 ? 4 : 8;

template <class V>
OPSMITH_INLINE constexpr int64_t tile_width() {
  return tile_vectors<V> * V::lanes();
}

/// Calls `body.operator()<n>()` with how many vectors the last tile of a row holds, or 0 for a row
/// narrower than one vector.
template <class V, int vectors = tile_vectors<V>, class Body>
OPSMITH_INLINE auto with_last_tile(int64_t width, const Body& body) {
  if constexpr (vectors > 0) {
    if (width < V::lanes() || (divide_up(width, V::lanes()) - 1) % tile_vectors<V> + 1 != vectors) {
      return with_last_tile<V, vectors - 1>(width, body);
    }
  }
  return body.template operator()<vectors>();
}

/// Sums terms [begin, end) over the columns from `column` up to `end_column`, which `vectors` hold.
/// With no vectors, they are a whole row that is narrower than one.
///
/// Unless term i is skipped, `terms.visit(i, column, add)` calls `add(load, scale)`, where
/// `load(offset, count...)` gives a vector of its row, that far from `column`. The offsets are then
/// constants, which take no registers. `terms.prefetch_ahead(i, column, columns)`
/// prefetches that part of a later term. Then `finish(for_each)` runs, and `for_each(store)` calls
/// `store(sum, column, count...)` for each vector.
template <class V, int vectors>
OPSMITH_INLINE void sum_tile(const auto& terms, int64_t begin, int64_t end, int64_t column,
                             int64_t end_column, const auto& finish) {
  const auto sum = [&]<int... index>(std::integer_sequence<int, index...>,
                                     auto... count) OPSMITH_INLINE_LAMBDA {
    // The last vector overlaps its neighbour instead of being masked: both store the same sums.
    const auto offset_of = [&](int i) OPSMITH_INLINE_LAMBDA {
      return vectors > 0 && i == vectors - 1 ? end_column - column - V::lanes() : i * V::lanes();
    };
    // The sums are a parameter pack because scalable vectors cannot form an array.
    [&](auto... sums) OPSMITH_INLINE_LAMBDA {
      for (int64_t i = begin; i < end; ++i) {
        terms.prefetch_ahead(i, column, sizeof...(index) * V::lanes());
        terms.visit(i, column, [&](const auto& load, auto scale) OPSMITH_INLINE_LAMBDA {
          ((sums = V::fma(load(offset_of(index), count...), scale, sums)), ...);
        });
      }
      finish([&](const auto& store) OPSMITH_INLINE_LAMBDA {
        (store(sums, column + offset_of(index), count...), ...);
      });
    }((void(index), V::splat(0.0F))...);
  };
  if constexpr (vectors == 0)
    sum(std::integer_sequence<int, 0>{}, end_column);
  else
    sum(std::make_integer_sequence<int, vectors>{});
}

}  // namespace opsmith::OPSMITH_TARGET
