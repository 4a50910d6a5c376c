#pragma once

// Passing any number of left rows over one prepared stretch of a panel.

#include <algorithm>

#include "base/arithmetic.h"
#include "base/prefetch.h"
#include "ops/gemm/engine.h"

namespace opsmith::ops::gemm {

/// Multiplies `vectors` of the panel, or all of it if the kernel has no narrower tiles. `next` is
/// prefetched meanwhile.
inline void multiply_tiles(const Microkernel& kernel, Tiles tiles, int64_t vectors,
                           const Region& next) {
  const int64_t rows = tiles.rows;
  const int64_t count = divide_up(rows, kernel.rows);
  const int64_t pairs = std::max<int64_t>(tiles.steps / 2, 1);
  // The microkernel itself fetches a region of one run. Others are fetched between its calls.
  tiles.ahead = next.runs == 1 ? next.data : tiles.right;
  tiles.ahead_step = next.runs == 1
                         ? std::min(divide_up(next.run_bytes, count * pairs),
                                    round_up(kernel.columns * word_bytes(kernel.words), cache_line))
                         : 0;
  const int64_t runs_per_tile = next.runs > 1 && count > 1 ? divide_up(next.runs, count) : 0;
  const bool narrow = vectors * kernel.lanes < kernel.columns && kernel.by_vectors != nullptr;
  for (int64_t left = rows, run = 0; left > 0; left -= tiles.rows) {
    for (const int64_t end = std::min(run + runs_per_tile, next.runs); run < end; ++run)
      prefetch(next.data + run * next.stride, next.run_bytes);
    // A low tile cannot hide the latency of its sums, so a short remainder shares the last tile's
    // rows evenly with it.
    const int64_t rest = left % kernel.rows;
    const int64_t shared =
        2 * rest < kernel.rows && rest > 0 && !narrow ? kernel.rows + rest : rest;
    if (left > shared) {
      tiles.rows = runs_per_tile > 0 ? kernel.rows : left - shared;
    } else {
      tiles.rows = left > kernel.rows ? round_up(left / 2, 2) : left;
    }
    (narrow ? kernel.by_vectors[vectors - 1]
            : kernel.by_rows[std::min(tiles.rows, kernel.rows) - 1])(tiles);
    if (left == tiles.rows) return;
    tiles.left += tiles.rows * tiles.left_stride;
    if (tiles.earlier != nullptr) tiles.earlier += tiles.rows * tiles.earlier_stride;
    tiles.sums += tiles.rows * tiles.sums_stride;
    tiles.row += tiles.rows;
    if (tiles.totals != nullptr) tiles.totals += tiles.rows * tiles.totals_stride;
    tiles.ahead += divide_up(tiles.rows, kernel.rows) * pairs * tiles.ahead_step;
  }
}

}  // namespace opsmith::ops::gemm
