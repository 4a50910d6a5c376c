#pragma once

// Jagged tensors: `values` [L, ...] and one to five levels of int32 or int64 offsets. The first
// level has B + 1 entries, each level indexes the next, and the last indexes `values`.
// The dense form is [B, one extent per level, ...]. Any dtype will do.

#include <span>

#include "opsmith/context.h"
#include "opsmith/view.h"

namespace opsmith {

inline constexpr int max_jagged_levels = 5;

/// Fills contiguous `dense`, cutting longer segments and padding shorter ones. `padding` is one
/// element of the values' dtype, or absent for zero.
void jagged_to_padded_dense(const Context& context, ConstView values,
                            std::span<const ConstView> offsets, View dense, ConstView padding = {});

/// Fills contiguous `values`. Those that lie outside the dense extents become zero.
void dense_to_jagged(const Context& context, ConstView dense, std::span<const ConstView> offsets,
                     View values);

/// The last entry of the last level: how many rows of values the offsets need.
int64_t jagged_size(std::span<const ConstView> offsets);

// Elementwise arithmetic, on floats, int32 or int64. All arrays have one type, and outputs are
// contiguous. A value that lies outside the dense extents meets a zero.

/// `out` is shaped like `values`. A second dense array is added too, before rounding.
void jagged_dense_add(const Context& context, ConstView values, std::span<const ConstView> offsets,
                      ConstView dense, View out, ConstView second_dense = {});
void jagged_dense_mul(const Context& context, ConstView values, std::span<const ConstView> offsets,
                      ConstView dense, View out);
/// The dense form of `values` times `factors`, which is the gradient of a dense factor.
void jagged_jagged_mul_to_dense(const Context& context, ConstView values, ConstView factors,
                                std::span<const ConstView> offsets, View dense);

// Each segment as a matrix. There is one level, of B segments and L rows in all. All arrays have
// one type, float32, float16 or bfloat16, sums are float32, and outputs are contiguous. Only the
// first `max_length` rows of a segment count, and the other rows of a jagged output become zero.

/// `values` [L, K] times each segment's matrix of `dense` [B, K, N] gives `out` [L, N].
void jagged_dense_bmm(const Context& context, ConstView values, ConstView offsets, ConstView dense,
                      int64_t max_length, View out);

/// Each segment of `left` [L, M], transposed, times that of `right` [L, N] gives `out` [B, M, N].
void jagged_jagged_bmm(const Context& context, ConstView left, ConstView right, ConstView offsets,
                       int64_t max_length, View out);

/// For each of H heads, the sum of a segment's rows under its own weights. `weights` is
/// [B * H, max_length], `values` is [L, H * D], and `out` is [B * H, D].
void dense_vec_jagged_mul(const Context& context, ConstView weights, ConstView values,
                          ConstView offsets, View out);
void dense_vec_jagged_mul_backward(const Context& context, ConstView gradient, ConstView weights,
                                   ConstView values, ConstView offsets, View weights_gradient,
                                   View values_gradient);

/// The softmax of each column of `values` [L, D] within each segment.
void jagged_softmax(const Context& context, ConstView values, ConstView offsets, int64_t max_length,
                    View out);
void jagged_softmax_backward(const Context& context, ConstView gradient, ConstView output,
                             ConstView offsets, int64_t max_length, View out);

}  // namespace opsmith
