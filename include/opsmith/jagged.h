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

}  // namespace opsmith
