#pragma once

// A tile's sums where each warp loads its operands into registers and multiplies them there.
// tile.h describes the members.

#include "gpu/dialect.h"

#include "gpu/tensor_gemm/slices.h"

namespace opsmith::gpu {

template <class Element, Major a_major, Major b_major, int tile_columns>
class TensorSums {
  // The nearer a warp's part is to a square, the less it loads for each product.
  static constexpr int warps_across = tile_columns == 64 ? 2 : 4;
  static constexpr int rows = tensor_tile_rows * warps_across / block_warps;
  static constexpr int columns = tile_columns / warps_across;

 public:
  static constexpr int slices_in_use = 0;

  OPSMITH_DEVICE static void slice_has_arrived() {}

  OPSMITH_DEVICE void start(uint32_t a_slice, uint32_t b_slice) {
    const int matrix = lane() / 8;
#pragma unroll
    for (int step = 0; step < slice_steps; ++step) {
      uint32_t b[columns / 16][4];
#pragma unroll
      for (int j = 0; j < columns / 16; ++j)
        load<b_major>(b[j], b_slice, first_column() + 16 * j + matrix / 2 * 8,
                      2 * step + matrix % 2);
#pragma unroll
      for (int i = 0; i < rows / 16; ++i) {
        uint32_t a[4];
        load<a_major>(a, a_slice, first_row() + 16 * i + matrix % 2 * 8, 2 * step + matrix / 2);
#pragma unroll
        for (int j = 0; j < columns / 8; ++j)
          warp_multiply<Element>(sums_[i][j], a, b[j / 2] + j % 2 * 2);
      }
    }
  }

  OPSMITH_DEVICE static void wait_for_earlier_slices() {}
  OPSMITH_DEVICE static void wait() {}

  template <class Visit>
  OPSMITH_DEVICE void for_each_pair(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < rows / 8; ++i) {
#pragma unroll
      for (int j = 0; j < columns / 8; ++j) {
        visit(first_row() + 8 * i + lane() / 4, first_column() + 8 * j + lane() % 4 * 2,
              sums_[i / 2][j] + i % 2 * 2);
      }
    }
  }

 private:
  OPSMITH_DEVICE static int lane() { return threadIdx.x % warp_lanes; }
  OPSMITH_DEVICE static int first_row() { return threadIdx.x / warp_lanes / warps_across * rows; }
  OPSMITH_DEVICE static int first_column() {
    return threadIdx.x / warp_lanes % warps_across * columns;
  }

  /// Each eight lanes name one matrix: eight rows from `row` on, and 16 bytes along k.
  template <Major major>
  OPSMITH_DEVICE static void load(uint32_t (&to)[4], uint32_t slice, int row, int k_chunk) {
    const int panel = row / panel_lines * panel_lines;
    const uint32_t place =
        major == Major::k ? place_in_slice(row + lane() % 8, k_chunk)
                          : place_in_slice(panel + 8 * k_chunk + lane() % 8, (row - panel) / 8);
    load_matrices<major == Major::mn>(to, slice + place);
  }

  uint32_t sums_[rows / 16][columns / 8][4] = {};
};

}  // namespace opsmith::gpu
