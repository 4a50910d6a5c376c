#pragma once

// The remapping of a table of raw ids. It is a hash table that is used as it lies in a file, so
// opening one builds nothing. docs/serving.md gives the format.

#include <algorithm>
#include <cstdint>
#include <optional>

#include "base/hash.h"
#include "base/index_array.h"
#include "base/rows.h"
#include "base/unaligned.h"
#include "kernels/embedding/table_rows.h"

namespace opsmith::ops::serving {

/// One cache line, or one read of a file, settles most searches.
struct IdBucket {
  static constexpr int64_t slots = 4;
  static constexpr int64_t words = 2 * slots;

  /// The id's row, `no_row` if it has none, or nothing if the search goes on in the next bucket.
  std::optional<int64_t> row_of(int64_t id) const {
    int64_t row = no_row;
    for (int64_t slot = slots; slot-- > 0;) row = ids[slot] == id ? rows[slot] : row;
    return row != no_row || rows[slots - 1] == no_row ? std::optional(row) : std::nullopt;
  }

  int64_t ids[slots];
  int64_t rows[slots];  ///< The empty slots come last, and have `no_row`.
};

/// The order in which a search visits the buckets. Bucket 0 holds only the seed, as its first id.
struct IdSearch {
  /// `hash_ids` takes another seed sooner than let an id lie further from its home. So neither
  /// chosen ids nor a damaged file can make a search long.
  static constexpr int64_t most_buckets = 256;

  int64_t home(int64_t id) const {
    const uint64_t fraction = mix64(static_cast<uint64_t>(id) ^ seed) >> 32;
    return 1 + static_cast<int64_t>(fraction * static_cast<uint64_t>(buckets - 1) >> 32);
  }
  int64_t next(int64_t bucket) const { return bucket + 1 < buckets ? bucket + 1 : 1; }

  int64_t buckets;
  uint64_t seed;
};

inline bool is_shape_of_hashed_ids(int64_t buckets, int64_t words) {
  return buckets >= 2 && buckets <= UINT32_MAX && words == IdBucket::words;
}

/// Sets `rows[i]` for the ids [begin, end). The caller checks that the rows exist.
void find_hashed_ids(const Rows& buckets, IndexArray ids, int64_t begin, int64_t end,
                     int64_t* rows);

}  // namespace opsmith::ops::serving
