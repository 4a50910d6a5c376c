#pragma once

// A paged cache of keys and values. Indices are int32 or int64, and all are checked before
// anything is written. No result depends on the number of threads.

#include <cstdint>
#include <optional>
#include <span>

#include "opsmith/plan.h"
#include "opsmith/view.h"

namespace opsmith {

/// For each row (source, destination) of `block_mapping`, copies that block within every cache,
/// bit for bit. A block is one index of the first axis, of any type and shape. A source may repeat.
/// A destination may not, and may not be a source.
void copy_blocks(const Context& context, std::span<const View> caches, ConstView block_mapping);

/// The same, where source i goes to the destinations from `cum_sum[i - 1]`, or 0, to `cum_sum[i]`.
void block_copy(const Context& context, View key_cache, View value_cache,
                ConstView src_block_indices, ConstView dst_block_indices, ConstView cum_sum);

/// Writes keys and values [tokens, heads, width] into caches [blocks, block_size, heads, width].
/// Token t goes to slot `slot_mapping[t]`, which is block * block_size + position, or -1 to skip
/// it. No slot may repeat. float32, float16 and bfloat16 convert to each other; other types are
/// copied.
void write_kv_cache(const Context& context, ConstView keys, ConstView values, View key_cache,
                    View value_cache, ConstView slot_mapping);

/// Attention of one new token per sequence to its first `lengths[s]` cached ones.
/// `query` is [sequences, query heads, key width], and `out` is contiguous, with the values' width.
/// Consecutive query heads share a head of the cache. Row s of `block_tables` lists the blocks of
/// sequence s in order; entries past its length are ignored. A length of 0 gives zeros.
/// All are float32, float16 or bfloat16, and sums are float32. `scale` is 1 / sqrt(width) by
/// default.
void paged_attention(const Context& context, ConstView query, ConstView key_cache,
                     ConstView value_cache, ConstView block_tables, ConstView lengths, View out,
                     std::optional<float> scale = {});

/// See plan.h. Inputs: keys, values, slot_mapping. Outputs: key_cache, value_cache.
Plan plan_write_kv_cache(const Context& context, ConstView keys, ConstView values, View key_cache,
                         View value_cache, ConstView slot_mapping);

/// Inputs: query, key_cache, value_cache, block_tables, lengths. Output: out. One plan serves any
/// lengths that add up to at most `most_tokens`, which sizes the workspace. By default that is all
/// that the block tables can hold.
Plan plan_paged_attention(const Context& context, ConstView query, ConstView key_cache,
                          ConstView value_cache, ConstView block_tables, ConstView lengths,
                          View out, std::optional<float> scale = {},
                          std::optional<int64_t> most_tokens = {});

}  // namespace opsmith
