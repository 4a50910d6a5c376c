#pragma once

// Attention over whole sequences, and rotary embedding. Arrays are float32, float16 or bfloat16
// with any strides, and sums are float32. No result depends on the number of threads. kv_cache.h
// has attention to a paged cache.

#include <cstdint>
#include <optional>

#include "opsmith/plan.h"
#include "opsmith/view.h"

namespace opsmith {

struct AttentionOptions {
  /// It broadcasts to [batch, heads, queries, keys]. A bool says whether a query may see a key, and
  /// a float is added to the score.
  ConstView mask{};
  bool causal = false;           ///< Then query i sees only keys 0 to i.
  std::optional<float> scale{};  ///< Of the scores. By default it is 1 / sqrt(width).
  /// Gives NaN wherever a softmax and a product would: for a query whose mask hides every key, and
  /// from a hidden key's NaN. The keys that the mask hides then take as long as the others.
  bool keeps_nans = false;
};

/// out = softmax(scale * query * key^T + mask) * value. The scores are made a tile at a time, so
/// memory grows with the length and not with its square. A query that sees no key gives zeros.
///
/// Shapes: query [batch, heads, queries, width], key [batch, key heads, keys, width], value [batch,
/// key heads, keys, value width], out [batch, heads, queries, value width]. Consecutive heads share
/// a key head. `out` must not overlap an input.
void attention(const Context& context, ConstView query, ConstView key, ConstView value, View out,
               const AttentionOptions& options = {});

/// See plan.h. Inputs: query, key, value, mask. Output: out.
Plan plan_attention(const Context& context, ConstView query, ConstView key, ConstView value,
                    View out, const AttentionOptions& options = {});

struct RotaryOptions {
  /// Pairs neighbouring columns, as GPT-J does. Otherwise column i is paired with column
  /// i + columns / 2, as in Llama.
  bool interleaved = false;
  /// How many of the first columns turn, by default all. It is even. The others are copied.
  std::optional<int64_t> columns{};
};

/// Turns each pair (a, b) of x's last axis into (a cos - b sin, b cos + a sin). `cos` and `sin`
/// broadcast along the other axes, and have an entry for each pair, or else for each column that
/// turns. `out` has x's type and shape, and may be `x`.
void rotary_embedding(const Context& context, ConstView x, ConstView cos, ConstView sin, View out,
                      const RotaryOptions& options = {});

/// See plan.h. Inputs: x, cos, sin. Output: out.
Plan plan_rotary_embedding(const Context& context, ConstView x, ConstView cos, ConstView sin,
                           View out, const RotaryOptions& options = {});

}  // namespace opsmith
