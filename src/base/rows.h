#pragma once

#include <cstddef>
#include <cstdint>

#include "base/inline.h"
#include "opsmith/view.h"

namespace opsmith {

/// A matrix whose rows are contiguous.
struct Rows {
  std::byte* data;
  int64_t count;
  int64_t width;
  int64_t stride;  ///< In bytes.
  DType dtype;
  /// Whether to write them past the caches. Only for float32 rows that fill whole cache lines.
  bool streamed = false;

  /// Wraps around instead of overflowing, so an unchecked id can be prefetched.
  template <class T = std::byte>
  OPSMITH_INLINE T* at(int64_t row) const {
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(data) +
                                static_cast<uintptr_t>(row) * static_cast<uintptr_t>(stride));
  }
};

/// The view as rows. A vector has rows of one element, and an absent view has none.
/// Rows has no read-only twin: write through it only if the view was writable.
Rows rows_of(const ConstView& view);

/// Whether every row starts at a multiple of `bytes`.
OPSMITH_INLINE bool rows_aligned(const Rows& rows, int64_t bytes) {
  return (reinterpret_cast<intptr_t>(rows.data) | rows.stride) % bytes == 0;
}

}  // namespace opsmith
