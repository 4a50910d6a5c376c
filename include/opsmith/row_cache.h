#pragma once

// FBGEMM's set-associative cache of quantized rows, with the meaning of its CUDA kernels. The
// state is the caller's arrays. For a cache that manages itself, see embedding_store.h.
//
// A linear index numbers the rows of all cached tables. Their count, H, stands for "not cached".
// Location set * ways + way is a row of the cache, and -1 is a miss.

#include <cstdint>
#include <span>

#include "opsmith/serving.h"

namespace opsmith {

/// out[i] = first_rows[f] + ids[i], or H if either is negative or the sum is past H. `first_rows`
/// is [F + 1] and ends in H. Feature f is the one whose bags hold position i + `first_position`;
/// bags are divided evenly, or by `feature_bag_offsets` [F + 1]. `out` is int64.
void linearize_cache_indices(const Context& context, ConstView first_rows, ConstView ids,
                             ConstView offsets, View out, ConstView feature_bag_offsets = {},
                             int64_t first_position = 0);

/// The same with each id's feature given. `out` has the type of `ids`.
void linearize_cache_indices_from_row_idx(const Context& context, ConstView first_rows,
                                          ConstView features, ConstView ids, View out);

/// What a cache holds copies of.
struct CacheSource {
  std::span<const QuantizedTable> tables;  ///< One per feature.
  ConstView first_rows;                    ///< As above.
  int64_t total_rows;                      ///< H.
  ConstView feature_of_row;                ///< [H]: a feature of each linear index's table.
};

/// All contiguous.
struct RowCache {
  View residents;  ///< int64 [sets, ways]: linear indices, or -1. The set is a hash of the index.
  View rows;       ///< uint8 [sets * ways, the widest row].
  /// Optional int32 [6], added to: calls, indices, distinct indices, distinct misses, misses that
  /// found no room, and misses in lookups.
  View statistics{};
};

/// Brings in the missing rows of `linear_indices`, each over the least recently used way of its
/// set, but never over a row of this call. `last_used` is int64 [sets, ways], and `time` grows
/// from 1.
void lru_cache_populate(const Context& context, const CacheSource& source, ConstView linear_indices,
                        int64_t time, const RowCache& cache, View last_used);

/// The same by frequency: a row enters unless every resident has been used more often.
/// `use_counts` is int64 [H + 1]. It keeps no statistics.
void lfu_cache_populate(const Context& context, const CacheSource& source, ConstView linear_indices,
                        const RowCache& cache, View use_counts);

/// With one way: a set's first miss replaces its resident, unless that is used in this call.
/// `last_missed` is like `last_used`. Statistic 4 counts the replacements.
void direct_mapped_cache_populate(const Context& context, const CacheSource& source,
                                  ConstView linear_indices, int64_t time, const RowCache& cache,
                                  View last_used, View last_missed);

/// Writes each index's location, or -1, to int32 `locations`. `invalid_index` is not a miss.
void cache_lookup(const Context& context, ConstView linear_indices, ConstView residents,
                  int64_t invalid_index, View locations, View statistics = {});

}  // namespace opsmith
