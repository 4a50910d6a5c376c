#pragma once

// A block computes a tile of the output on tensor cores. The operands' slices go round a ring of
// stages in shared memory: while one is multiplied, the next few are on their way.
//
// `TensorSums` holds the sums, and has:
//   slice_has_arrived()         called by each thread once its own copies of a slice have landed;
//   start(a_slice, b_slice)     adds a slice's products, or starts to;
//   wait_for_earlier_slices()   after which at most `slices_in_use` slices are still being read;
//   wait()                      after which none is;
//   for_each_pair(visit)        gives this thread's sums as visit(row, column, two neighbours).

#include "gpu/dialect.h"

#include "base/arithmetic.h"
#include "gpu/tensor_gemm/output.h"
#include "gpu/tensor_gemm/slices.h"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#include "gpu/tensor_gemm/warpgroup_sums.h"
#else
#include "gpu/tensor_gemm/warp_sums.h"
#endif

namespace opsmith::gpu {

template <class Element, Major a_major, Major b_major, int tile_columns>
OPSMITH_DEVICE void multiply_tile(const TensorMultiply& given, int64_t number, int64_t row,
                                  int64_t column) {
  using Sums = TensorSums<Element, a_major, b_major, tile_columns>;
  using Number = std::conditional_t<sizeof(Element) == 1, Bytes, Floats<Element>>;
  constexpr int stages = stages_for(tile_columns);
  constexpr int ahead = stages - 1 - Sums::slices_in_use;
  constexpr uint32_t a_bytes = tensor_tile_rows * slice_bytes;
  constexpr uint32_t stage_bytes = a_bytes + tile_columns * slice_bytes;
  const Multiply& task = given.product;
  const uint32_t ring = shared_address(launch_shared_memory());
  const auto after = [&](uint32_t stage) {
    return stage == ring + (stages - 1) * stage_bytes ? ring : stage + stage_bytes;
  };

  SliceCopier<Element, a_major, tensor_tile_rows> a(task.a, number, row, task.m);
  SliceCopier<Element, b_major, tile_columns> b(task.b, number, column, task.n);
  uint32_t filled = ring;
  int64_t to_copy = task.k;
  const auto copy_next_slice = [&] {
    if (to_copy > 0) {
      a.start(filled, to_copy);
      b.start(filled + a_bytes, to_copy);
    }
    // An empty group keeps the count that the waits rely on.
    commit_copies();
    to_copy -= a.depth;
    filled = after(filled);
  };
#pragma unroll 1
  for (int i = 0; i < ahead; ++i) copy_next_slice();

  Sums sums;
  uint32_t stage = ring;
#pragma unroll 1
  for (int64_t left = task.k; left > 0; left -= a.depth, stage = after(stage)) {
    wait_for_copies<ahead - 1>();
    Sums::slice_has_arrived();
    // This slice is now whole, and no warp still reads the stage that is filled next.
    __syncthreads();
    sums.start(stage, stage + a_bytes);
    copy_next_slice();
    Sums::wait_for_earlier_slices();
  }
  sums.wait();
  __syncthreads();

  const TileOutput<Number, tile_columns> output(task, launch_shared_memory(), number, row, column);
  sums.for_each_pair([&](int i, int j, const uint32_t* pair) { output.put_pair(i, j, pair); });
  __syncthreads();
  output.write(given.in_packets);
  __syncthreads();
}

template <class Element, Major a_major, Major b_major, int tile_columns>
OPSMITH_DEVICE void multiply_on_tensor_cores(const TensorMultiply& given) {
  // Going down a band of tiles before going across lets the blocks that run together share their
  // slices in the L2 cache.
  constexpr int64_t band_height = 16;
  const int64_t tiles_down = divide_up(given.product.m, tensor_tile_rows);
  const int64_t tiles_across = divide_up(given.product.n, tile_columns);
  for_each_by_layer(given.product.batch, [&](int64_t number) {
    for_each_by_block(tiles_down * tiles_across, [&](int64_t tile) {
      const int64_t top = tile / (band_height * tiles_across) * band_height;
      const int64_t height = tiles_down - top < band_height ? tiles_down - top : band_height;
      const int64_t in_band = tile - top * tiles_across;
      multiply_tile<Element, a_major, b_major, tile_columns>(
          given, number, (top + in_band % height) * tensor_tile_rows,
          in_band / height * tile_columns);
    });
  });
}

}  // namespace opsmith::gpu
