#pragma once

// Copying the windows of a convolution into left rows of a product, which is known as im2col.

#include <cstdint>

#include "base/arithmetic.h"
#include "kernels/conv/kernels.h"
#include "simd/bytes.h"

namespace opsmith::OPSMITH_TARGET {

/// Calls `copy(to, from)` for each tap in the image, and `fill(to)` for the others.
OPSMITH_INLINE void for_each_tap(const TapRow row, const auto& copy, const auto& fill) {
  const int64_t reach = (row.taps - 1) * row.dilation, tap_step = row.dilation * row.pixel_bytes;
  std::byte* to = row.to;
  for (int64_t pixel = 0, column = row.first; pixel < row.pixels;
       ++pixel, column += row.stride, to += row.to_stride) {
    if (column >= 0 && column + reach < row.columns) {
      const std::byte* from = row.inputs + column * row.pixel_bytes;
      copy(to, from);
      if (row.taps == 1) continue;
      copy(to + row.bytes, from + tap_step);
      for (int64_t tap = 2; tap < row.taps; ++tap)
        copy(to + tap * row.bytes, from + tap * tap_step);
      continue;
    }
    for (int64_t tap = 0, at = column; tap < row.taps; ++tap, at += row.dilation) {
      below(at, row.columns) ? copy(to + tap * row.bytes, row.inputs + at * row.pixel_bytes)
                             : fill(to + tap * row.bytes);
    }
  }
}

/// A short tap takes one move of `size` bytes, or two that overlap, so that nothing beside it is
/// read or written.
template <class V, int64_t size = 64>
void gather_taps(const TapRow& row) {
  const int64_t bytes = row.bytes, last = bytes - size;
  const uint8_t zero = row.zero;
  if constexpr (size > 1) {
    if (bytes < size) return gather_taps<V, size / 2>(row);
  }
  if (size == 64 && bytes > 2 * size) {
    return for_each_tap(
        row,
        [=](std::byte* to, const std::byte* from)
            OPSMITH_INLINE_LAMBDA { __builtin_memcpy(to, from, bytes); },
        [=](std::byte* to) OPSMITH_INLINE_LAMBDA { __builtin_memset(to, zero, bytes); });
  }
  constexpr int64_t width = size < simd::Bytes<V>::count ? size : simd::Bytes<V>::count;
  using Move [[gnu::vector_size(width), gnu::aligned(1), gnu::may_alias]] = uint8_t;
  const auto move = [](std::byte* to, const std::byte* from) OPSMITH_INLINE_LAMBDA {
    for (int64_t at = 0; at < size; at += width)
      *reinterpret_cast<Move*>(to + at) = *reinterpret_cast<const Move*>(from + at);
  };
  std::byte zeros[2 * size];
  __builtin_memset(zeros, zero, sizeof zeros);
  const auto copy = [=](std::byte* to, const std::byte* from) OPSMITH_INLINE_LAMBDA {
    move(to, from);
    if (last > 0) move(to + last, from + last);
  };
  if (bytes > 0)
    for_each_tap(row, copy, [&](std::byte* to) OPSMITH_INLINE_LAMBDA { copy(to, zeros); });
}

}  // namespace opsmith::OPSMITH_TARGET
