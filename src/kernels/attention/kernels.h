#pragma once

#include <cstddef>
#include <cstdint>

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

/// `scores` is [query heads, part_tokens].
struct AttentionKernels {
  /// memcpy that writes past the caches, and prefetches `next`. A thread's last call passes null.
  void (*stream_bytes)(const std::byte* from, int64_t bytes, std::byte* to, const std::byte* next);
  /// `queries` is [query heads, width].
  void (*score)(const CachedTokens& keys, const float* queries, float* scores);
  /// Turns one head's scores into exp(score - greatest), and gives the greatest and their total.
  void (*exponentiate)(float* scores, int64_t count, float& greatest, float& total);
  /// Adds the weighted values to `sums` [query heads, width].
  void (*add_values)(const CachedTokens& values, const float* scores, float* sums);
};

OPSMITH_DISPATCH(AttentionKernels, attention_kernels)

}  // namespace opsmith
