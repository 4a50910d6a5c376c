#pragma once

// Attention within sequences of different lengths that lie end to end, for training and serving.
// Nothing is padded, scores exist only a tile at a time, and tiles that no query sees are skipped.
//
// Arrays are float32, float16 or bfloat16, and sums are float32. Inputs have any strides. An output
// has a contiguous last axis, and overlaps no other array. No result depends on the number of
// threads.

#include <cstdint>
#include <optional>

#include "opsmith/plan.h"
#include "opsmith/random.h"
#include "opsmith/view.h"

namespace opsmith {

struct JaggedSequences {
  ConstView query;  ///< [tokens, heads, width].
  ConstView key;    ///< [tokens, heads, width].
  ConstView value;  ///< [tokens, heads, value width].
  /// int32 or int64 [sequences + 1], which ascend from 0 to the number of tokens.
  ConstView offsets;
};

/// Each has the shape of the input of that name, and is overwritten.
struct JaggedGradients {
  View query;
  View key;
  View value;
};

struct JaggedAttentionOptions {
  bool causal = false;           ///< Then a token sees only itself and those before it.
  std::optional<float> scale{};  ///< Of the scores. By default it is 1 / sqrt(width).
  /// Of the weights, after the softmax. The backward pass must be given the same.
  Dropout dropout{};
};

/// out = softmax(scale * query * key^T) * value, within each sequence and head. `out` is [tokens,
/// heads, value width]. `log_totals` may be absent. It is contiguous float32 [tokens, heads], and
/// gets the logarithm of each softmax's denominator, which the backward pass needs.
void jagged_attention(const Context& context, const JaggedSequences& sequences, View out,
                      View log_totals, const JaggedAttentionOptions& options = {});

/// See plan.h. Inputs: query, key, value, offsets. Output: out. It serves any offsets, as long as
/// they are as many.
Plan plan_jagged_attention(const Context& context, const JaggedSequences& sequences, View out,
                           const JaggedAttentionOptions& options = {});

/// `out` and `log_totals` are the forward pass's results, and `gradient` is that of `out`.
void jagged_attention_backward(const Context& context, const JaggedSequences& sequences,
                               ConstView out, ConstView log_totals, ConstView gradient,
                               const JaggedGradients& gradients,
                               const JaggedAttentionOptions& options = {});

/// docs/attention.md has the rule for which keys a query sees.
struct HstuOptions {
  int64_t max_seq_len;  ///< The divisor. No sequence may be longer.
  float alpha;
  bool causal = true;
  /// int32 or int64 [sequences]: how many of each one's last tokens are candidates, which do not
  /// see each other.
  ConstView num_targets{};
  int64_t max_attn_len = 0;           ///< If it is not 0, a token sees only so many positions away.
  int64_t contextual_seq_len = 0;     ///< So many first tokens see the whole history.
  int64_t min_full_attn_seq_len = 0;  ///< `max_attn_len` spares so many of the history's last.
};

/// out[i] = the sum over the j that i sees of silu(alpha * query[i] . key[j]) / max_seq_len *
/// value[j]. `out` has a row for each query.
///
/// To rank candidates against a cached history, give fewer queries than keys. The queries then are
/// those of the last few tokens of each sequence, the same number for each.
void hstu_attention(const Context& context, const JaggedSequences& sequences, View out,
                    const HstuOptions& options);

/// As `plan_jagged_attention`, with num_targets as a fifth input.
Plan plan_hstu_attention(const Context& context, const JaggedSequences& sequences, View out,
                         const HstuOptions& options);

/// `gradient` is that of the forward pass's `out`.
void hstu_attention_backward(const Context& context, const JaggedSequences& sequences,
                             ConstView gradient, const JaggedGradients& gradients,
                             const HstuOptions& options);

}  // namespace opsmith
