#pragma once

// Moving rows of any type.

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "opsmith/view.h"
#include "runtime/tasks.h"

namespace opsmith {

/// `leading`, followed by the view's sizes from `first_axis` on.
inline Dims with_trailing(Dims leading, const ConstView& view, int first_axis = 1) {
  for (int axis = first_axis; axis < view.rank(); ++axis) leading.push_back(view.size(axis));
  return leading;
}

/// The size of what one index into the axes before `first_axis` selects.
inline int64_t row_bytes(const ConstView& view, int first_axis = 1) {
  return with_trailing({}, view, first_axis).product() * size_of(view.dtype());
}

/// Zeroes bytes [begin, end) of contiguous `out`.
inline void zero_bytes(const Context& context, const View& out, int64_t begin, int64_t end) {
  for_each_range(context, end - begin, 1, [&](int64_t first, int64_t last) {
    std::memset(out.as<std::byte>() + begin + first, 0, last - first);
  });
}

/// memcpy for pieces of unpredictable length that are written one after another. A short one is
/// copied as a fixed block, which spares a mispredicted branch; the excess is overwritten by the
/// next piece. `slack` bytes are valid at both ends.
inline void copy_piece(std::byte* to, const std::byte* from, int64_t bytes, int64_t slack) {
  constexpr int64_t block = 128;
  if (bytes <= block && slack >= block) {
    std::memcpy(to, from, block);
  } else if (bytes > 0) {
    std::memcpy(to, from, bytes);
  }
}

}  // namespace opsmith
