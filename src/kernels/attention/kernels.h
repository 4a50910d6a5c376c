#pragma once

#include <cstddef>
#include <cstdint>

#include "base/rows.h"
#include "kernels/dispatch.h"
#include "opsmith/dtype.h"

namespace opsmith {

/// A sequence is attended to in parts of this many tokens, which are then merged.
inline constexpr int64_t part_tokens = 256;

/// Tokens that follow one another within a block.
struct TokenRun {
  const std::byte* data;
  int64_t count;
};

/// The keys, or the values, of a part.
struct CachedTokens {
  /// After the last comes one more, which is only prefetched.
  const TokenRun* runs;
  int64_t run_count;
  int64_t token_stride;  ///< Both in bytes.
  int64_t head_stride;
  int64_t heads;
  int64_t group;  ///< Query heads to a head.
  int64_t width;
  DType dtype;
};

/// The scores of some queries against a block of keys, and what is known of those queries so far.
struct ScoreBlock {
  float* scores;   ///< They become weights. Each row has room for whole vectors.
  int64_t stride;  ///< In floats.
  int64_t rows;
  int64_t keys;
  int64_t first_seen;  ///< Row r sees at most the first `first_seen + r` keys.
  float scale;
  const std::byte* mask = nullptr;  ///< Rows of bool or of float32.
  int64_t mask_stride = 0;
  bool mask_is_bool = false;
  float* largest;    ///< Each row's largest score, which its weights are relative to.
  float* totals;     ///< The sum of each row's weights.
  float* shrinkage;  ///< It gets the factor by which each row's earlier weights have shrunk.
};

/// The keys of a tile that one query sees: those from `first` to `gap`, and the one before `end`.
/// Only a candidate has anything between the two, since it sees the history and then itself.
struct SeenKeys {
  int64_t first;
  int64_t gap;
  int64_t end;
};

/// A tile of jagged attention. Its rows have room for whole vectors, and what a query does not see
/// becomes zero.
struct SeenScores {
  float* weights;  ///< They come as scores.
  /// Null in a forward pass. They come as the gradient of the weights, and leave as that of the
  /// scaled scores.
  float* slopes;
  int64_t stride;  ///< In floats.
  int64_t rows;
  int64_t keys;
  const SeenKeys* seen;
  float scale;
};

/// What the backward pass of a softmax needs to know of a tile's queries.
struct SoftmaxResults {
  const float* out;  ///< With `gradient`, it has a row of `width` for each.
  const float* gradient;
  int64_t width;
  const float* log_totals;
  int64_t log_totals_stride;
};

/// A block of a generator's cache holds this many tokens.
inline constexpr int64_t block_tokens = 32;

/// One head of one sequence in a generator's cache. In each block it has its keys as [width,
/// block_tokens], so that scores need no sums across lanes, and then its values as [block_tokens,
/// width]. They are float32 or float16, or else uint8 that count from 128, with a float32 scale for
/// each token's key and then for each one's value.
struct CachedHead {
  OPSMITH_INLINE std::byte* block_of(int64_t token) const {
    return memory + blocks[token / block_tokens] * block_bytes;
  }

  std::byte* memory;  ///< Its place in block 0.
  int64_t block_bytes;
  const int32_t* blocks;
  DType dtype;
  int64_t key_width, value_width;
  int64_t values_at, scales_at;  ///< In bytes from its keys.
};

/// The keys that a query sees.
struct KeyRange {
  int64_t first;
  int64_t end;
};

/// Some queries, and the part of a head's tokens from `first_key` on. A query's result is its
/// weighted values, its greatest score, and its total weight. It does not depend on the others.
struct PartOfHead {
  CachedHead head;
  int64_t first_key;
  const float* queries;  ///< [rows, key width], scaled.
  const KeyRange* seen;  ///< Both ends ascend with the row.
  int64_t rows;
  float soft_cap;  ///< Unless it is zero, a score becomes soft_cap * tanh(score / soft_cap).
  float* scores;   ///< Room for [rows, part_tokens].
  float* results;
  const std::byte* then;  ///< The block to prefetch last.
};

struct RotaryRow {
  const float* x;
  const float* cos;
  const float* sin;
  float* out;  ///< It may be `x`.
  int64_t pairs;
  bool interleaved;
  bool by_column;  ///< Whether `cos` and `sin` have an entry for each column, or else each pair.
};

/// Where `scores` is a plain pointer, it is [query heads, part_tokens].
struct AttentionKernels {
  /// memcpy that writes past the caches, and prefetches `next`. A thread's last call passes null.
  void (*stream_bytes)(const std::byte* from, int64_t bytes, std::byte* to, const std::byte* next);
  /// `queries` is [query heads, width].
  void (*score)(const CachedTokens& keys, const float* queries, float* scores);
  /// Turns one head's scores into exp(score - greatest), and gives the greatest and their total.
  void (*exponentiate)(float* scores, int64_t count, float& greatest, float& total);
  /// Adds the weighted values to `sums` [query heads, width].
  void (*add_values)(const CachedTokens& values, const float* scores, float* sums);

  void (*weigh_scores)(const ScoreBlock& block);
  /// Multiplies each row by its factor. Whole vectors are read, and the stride is in floats.
  void (*scale_rows)(const float* from, int64_t from_stride, const float* factors, const Rows& to);
  void (*silu_weights)(const SeenScores& tile);
  void (*silu_gradients)(const SeenScores& tile);
  void (*softmax_gradients)(const SeenScores& tile, const SoftmaxResults& results);

  void (*rotate_row)(const RotaryRow& row);

  void (*cache_token)(const CachedHead& head, int64_t position, const float* key,
                      const float* value);
  void (*attend_to_part)(const PartOfHead& part);
  /// to = a * a_factor + b * b_factor.
  void (*mix_rows)(const float* a, float a_factor, const float* b, float b_factor, int64_t count,
                   float* to);
};

OPSMITH_DISPATCH(AttentionKernels, attention_kernels)

}  // namespace opsmith
