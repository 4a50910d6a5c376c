#pragma once

#include "opsmith/conv.h"

namespace opsmith::test {

/// Calls `visit(output pixel, input pixel, tap)` for each pair that a window joins.
inline void for_each_tap(const Dims& x, const Dims& out, const Window& w, bool transposed,
                         FunctionRef<void(int64_t, int64_t, int64_t)> visit) {
  const Dims& few = transposed ? x : out;
  const Dims& many = transposed ? out : x;
  for (int64_t pixel = 0; pixel < few[0] * few[1] * few[2]; ++pixel) {
    for (int64_t tap = 0; tap < w.size[0] * w.size[1]; ++tap) {
      const int64_t row = pixel / few[2] % few[1] * w.stride[0] + tap / w.size[1] * w.dilation[0] -
                          w.padding_before[0];
      const int64_t column =
          pixel % few[2] * w.stride[1] + tap % w.size[1] * w.dilation[1] - w.padding_before[1];
      if (row < 0 || row >= many[1] || column < 0 || column >= many[2]) continue;
      const int64_t other = (pixel / (few[1] * few[2]) * many[1] + row) * many[2] + column;
      transposed ? visit(other, pixel, tap) : visit(pixel, other, tap);
    }
  }
}

}  // namespace opsmith::test
