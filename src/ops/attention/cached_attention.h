#pragma once

// Causal attention for a generator: the new tokens of several sequences are added to a paged cache,
// and attend to it. Only the generator calls this, so its blocks and positions are trusted.

#include <cstdint>
#include <span>

#include "kernels/attention/kernels.h"
#include "opsmith/plan.h"

namespace opsmith::ops::attention {

/// What one attention layer has of each block: `heads` times a `CachedHead`, from `offset` on.
struct CacheLayer {
  int64_t scales_at() const;
  int64_t head_bytes() const;

  DType dtype;
  int64_t heads;
  int64_t key_width, value_width;
  int64_t offset;
};

/// The new tokens of one sequence.
struct SequenceChunk {
  int64_t first_row;  ///< Among all the new tokens.
  int64_t count;
  int64_t position;  ///< That of the first.
  const int32_t* blocks;
  /// A single token shares its keys among the workers, part by part. It needs a result of the
  /// kernel for each part and query head, and for each head of the cache a counter that is zero.
  float* results;
  int32_t* finished_parts;
};

/// It is filled in before each run. A block that a chunk of several tokens writes may be read by
/// any chunk of the same run, and one that a single token writes by no other.
struct CacheBatch {
  std::byte* memory = nullptr;
  int64_t block_bytes = 0;
  std::span<const SequenceChunk> chunks{};
};

struct CachedAttentionOptions {
  float scale;
  int64_t window;  ///< How many keys a query sees, its own included, or zero for all.
  float soft_cap;
};

/// Inputs: query, key and value, which are float32 [tokens, heads, width] with contiguous rows.
/// Output: contiguous `out`. The plan reads `batch` in each run, and serves any lengths.
Plan plan_cached_attention(const Context& context, const CacheBatch& batch, const CacheLayer& layer,
                           ConstView query, ConstView key, ConstView value, ConstView out,
                           const CachedAttentionOptions& options);

}  // namespace opsmith::ops::attention
