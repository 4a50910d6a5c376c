#pragma once

// Operators on lists of ids: scans, permutations, bucketing and deduplication.
//
// "Index" means int32 or int64, and the two may be mixed. Inputs can have any strides. Outputs are
// contiguous and overlap no input; after an error their contents are unspecified. Operators that
// only move data take any dtype. No result depends on the number of threads.

#include <cstdint>
#include <span>
#include <utility>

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

struct ColumnMove {
  int64_t input;
  int64_t input_column;
  int64_t output;
  int64_t output_column;
  int64_t columns;
};

/// Copies blocks of columns among matrices of one height and dtype. Columns that no move writes
/// become zero. Moves that write the same column are refused, or add up, as in a gradient.
void regroup_columns(const Context& context, std::span<const ConstView> inputs,
                     std::span<const ColumnMove> moves, std::span<const View> outputs,
                     bool add_overlaps = false);

/// Requests that each rank some ads, joined into one batch. Their bags come by request, then
/// feature, then ad, and a lookup needs them by feature, then request, then ad.
struct AdBatch {
  ConstView request_offsets;  ///< Index [requests + 1], from 0 to `ads`.
  int64_t ads = 0;
  bool broadcast = false;  ///< A request has one bag for each feature, which all its ads get.
};

/// `out` is [features, `ads` or more]. Its further columns become zero.
void reorder_ad_lengths(const Context& context, ConstView lengths, const AdBatch& batch, View out);
/// The two lists of offsets are the running sums of the lengths, before and after. The rest of
/// `out` becomes zero.
void reorder_ad_indices(const Context& context, ConstView offsets, ConstView ids,
                        ConstView reordered_offsets, const AdBatch& batch, View out);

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

struct UniqueBags {
  View lengths;  ///< Index [bags]. A group's distinct ids are dealt evenly among its bags.
  View ids;      ///< As long as the input: table by table, ascending, and then zeros.
  View inverse;  ///< int64: each input id's place in `ids`.
};

/// Keeps each table's distinct ids, and returns how many there are in all. Neighbouring features
/// share a table if their `table_starts` [features + 1] are equal and they are in one group. Group
/// g is features [groups[g], groups[g + 1]). `offsets` has features * batch size + 1 entries.
int64_t jagged_unique_indices(const Context& context, ConstView table_starts, ConstView groups,
                              ConstView offsets, ConstView ids, const UniqueBags& out);

struct RowSelection {
  ConstView from;
  ConstView rows;  ///< Index [M].
  View to;
};

/// For each selection, to[i] = from[rows[i]].
void group_index_select(const Context& context, std::span<const RowSelection> selections);

/// Its gradient, for floats: to[r] is the sum of from[i] over all i with rows[i] == r.
void group_index_select_backward(const Context& context, std::span<const RowSelection> selections);

/// Rows to select from matrices that lie end to end in one vector.
struct BatchSelection {
  /// The elements of all the matrices, and of all the selected rows. Throws if the lists are bad.
  std::pair<int64_t, int64_t> sizes() const;

  ConstView rows;  ///< Index: those of each matrix in turn.
  std::span<const int64_t> counts;
  std::span<const int64_t> heights;
  std::span<const int64_t> widths;
  /// Whether the result has each matrix's first selected row, then each one's second, and so on,
  /// which needs equal counts. Otherwise it goes matrix by matrix.
  bool interleaved = false;
};

void batch_index_select(const Context& context, ConstView matrices, const BatchSelection& selection,
                        View out);
void batch_index_select_backward(const Context& context, ConstView gradient,
                                 const BatchSelection& selection, View out);

}  // namespace opsmith
