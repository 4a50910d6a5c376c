#pragma once

// Transposing in the 16-byte vectors that every architecture's baseline has.

#include <cstring>
#include <utility>

#include "base/inline.h"

namespace opsmith {

/// Loads `count` rows from `from(r)`, zips their first half with the second `times` times, and
/// stores them at `to(r)`. log2(count) times interleaves them, and log2(lanes) times undoes that.
template <class T, int count, int times>
OPSMITH_INLINE void zip_rows(const auto& from, const auto& to) {
  using Row [[gnu::vector_size(16)]] = T;
  constexpr int lanes = 16 / sizeof(T);
  [&]<int... r, int... i>(std::integer_sequence<int, r...>, std::integer_sequence<int, i...>)
      OPSMITH_INLINE_LAMBDA {
        Row rows[count];
        (std::memcpy(&rows[r], from(r), 16), ...);
#pragma GCC unroll 4
        for (int time = 0; time < times; ++time) {
          Row zipped[count];
#pragma GCC unroll 8
          for (int pair = 0; pair < count / 2; ++pair) {
            const Row a = rows[pair], b = rows[pair + count / 2];
            zipped[2 * pair] = __builtin_shufflevector(a, b, (i / 2 + i % 2 * lanes)...);
            zipped[2 * pair + 1] =
                __builtin_shufflevector(a, b, (lanes / 2 + i / 2 + i % 2 * lanes)...);
          }
          ((rows[r] = zipped[r]), ...);
        }
        (std::memcpy(to(r), &rows[r], 16), ...);
      }(std::make_integer_sequence<int, count>{}, std::make_integer_sequence<int, lanes>{});
}

}  // namespace opsmith
