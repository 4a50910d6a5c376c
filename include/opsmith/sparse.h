#pragma once

// Operators on lists of ids: scans, permutations, bucketing and deduplication.
//
// "Index" means int32 or int64, and the two may be mixed. Inputs can have any strides. Outputs are
// contiguous and overlap no input; after an error their contents are unspecified. Operators that
// only move data take any dtype. No result depends on the number of threads.

#include <cstdint>
#include <span>

#include "opsmith/context.h"
#include "opsmith/memory.h"
#include "opsmith/view.h"

namespace opsmith {

enum class Scan : uint8_t {
  inclusive,  ///< Of the flattened input; `out` has its shape.
  exclusive,  ///< Likewise.
  complete,   ///< [n] to [n + 1], or [m, n] to [m, n + 1] by row, each starting with 0.
};

/// Running sums, from left to right in the input's dtype. Integer overflow throws.
void cumulative_sum(const Context& context, ConstView values, Scan scan, View out);

/// out[i] sums [segments[i] * scale, segments[i + 1] * scale) of the flattened values, as
/// `cumulative_sum` would.
void segment_sum_csr(const Context& context, int64_t scale, ConstView segments, ConstView values,
                     View out);

/// Each element's position within its segment. `starts` ascend, and the last segment ends with
/// `out`, which has their dtype. Elements before the first segment get 0.
void offsets_range(const Context& context, ConstView starts, View out);

/// out[permute[i]] = i. Throws unless `permute` is a permutation.
void invert_permute(const Context& context, ConstView permute, View out);

/// From a permutation of segments to that of their elements:
/// out[output_offsets[i] + j] = input_offsets[permute[i]] + j. The rest of `out` becomes zero.
void expand_into_jagged_permute(const Context& context, ConstView permute, ConstView input_offsets,
                                ConstView output_offsets, View out);

/// Reorders, repeats or drops the segments of jagged data. It is built from the lengths, so that
/// the caller can size the outputs, and then moves any number of arrays.
class SegmentPermutation {
 public:
  /// Output segment i is input segment `permute[i]`. With `lengths` [T] each entry is a segment,
  /// and with [T, B] each row is. They add up to no more than `input_size`.
  /// `permute` and `lengths` must outlive this object.
  SegmentPermutation(const Context& context, ConstView permute, ConstView lengths,
                     int64_t input_size);

  /// How many values the input segments hold.
  int64_t sum_of_lengths() const { return input_starts()[lengths_.size(0)]; }
  /// How many values the output segments hold.
  int64_t output_size() const { return output_starts()[permute_.size(0)]; }

  /// `out` is [P] or [P, B], in the lengths' dtype.
  void move_lengths(const Context& context, View out) const;
  /// From `values` [at least `sum_of_lengths()`, ...] to `out`, whose rows past `output_size()`
  /// become zero.
  void move(const Context& context, ConstView values, View out) const;
  /// The gradient of `move`, for floats: repeated segments add up and dropped ones get zero.
  void move_back(const Context& context, ConstView gradient, View out) const;

 private:
  int64_t* input_starts() const { return starts_.data<int64_t>(); }
  int64_t* output_starts() const { return input_starts() + lengths_.size(0) + 1; }
  /// Where each output segment starts in the input.
  int64_t* sources() const { return output_starts() + permute_.size(0) + 1; }

  ConstView permute_;
  ConstView lengths_;
  int64_t input_size_;
  Buffer starts_;
};

/// The `permute` that picks the same samples from each key of a keyed jagged tensor:
/// out[k * M + j] = k * batch_size + samples[j], as int64 [keys * M].
/// Checks that `offsets` is the complete running sum of `lengths` [keys * batch_size].
void select_samples(const Context& context, ConstView lengths, ConstView offsets, ConstView samples,
                    int64_t batch_size, View out);

/// Reorders the column blocks of `pooled` [B, columns, ...]. Output block i is input block
/// `permute[i]`, and block p starts at `block_offsets[p]`. The last runs to the final column.
void permute_pooled_embs(const Context& context, ConstView pooled, ConstView block_offsets,
                         ConstView permute, View out);

/// How ids are shared among ranks. docs/sparse.md has the rules.
struct Bucketing {
  int64_t ranks = 1;
  ConstView block_sizes;                    ///< Index [features].
  ConstView batch_sizes{};                  ///< Optional index [features]: each one's bags.
  ConstView total_blocks{};                 ///< Optional index [features].
  std::span<const ConstView> boundaries{};  ///< Optional, per feature: ascending from 0.
  bool keep_ids = false;
  ConstView keep_ids_per_feature{};  ///< Optional bool [features]; overrides `keep_ids`.
};

/// Leave out the outputs that are not wanted. The last three have the dtype of the ids.
struct Buckets {
  View lengths;         ///< [ranks * bags], rank-major.
  View ids;             ///< [N], in that order.
  View weights{};       ///< Moved like the ids.
  View positions{};     ///< Each output id's position in its original bag.
  View destinations{};  ///< Each input id's position in the output.
  View ranks{};         ///< Each input id's rank.
};

/// Splits the bags (`lengths`, feature-major) of `ids` and optional `weights` among ranks.
void block_bucketize(const Context& context, ConstView lengths, ConstView ids, ConstView weights,
                     const Bucketing& bucketing, const Buckets& out);

/// Sorts fewer than 2^31 `ids`, writes the distinct ones to `unique` and returns their number.
/// Optionally writes how often each occurs, and the stable argsort of `ids`, both as int32.
/// All three outputs are as long as `ids`, and unused entries become zero.
int64_t unique_indices(const Context& context, ConstView ids, View unique, View counts = {},
                       View order = {});

struct RowSelection {
  ConstView from;
  ConstView rows;  ///< Index [M].
  View to;
};

/// For each selection, to[i] = from[rows[i]].
void group_index_select(const Context& context, std::span<const RowSelection> selections);

/// Its gradient, for floats: to[r] is the sum of from[i] over all i with rows[i] == r.
void group_index_select_backward(const Context& context, std::span<const RowSelection> selections);

}  // namespace opsmith
