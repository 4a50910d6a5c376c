#pragma once

// A tile's sums on Hopper, whose tensor cores read shared memory themselves while the threads go
// on. Each warpgroup, which is four warps, has 64 rows. tile.h describes the members.

#include "gpu/dialect.h"

#include "gpu/tensor_gemm/slices.h"

namespace opsmith::gpu {

template <class Element, Major a_major, Major b_major, int tile_columns>
class TensorSums {
  static constexpr int warpgroup_threads = 4 * warp_lanes;
  static constexpr int panel_bytes = panel_lines * slice_bytes;

 public:
  /// One slice's products are queued behind the last one's, so the tensor cores never idle.
  static constexpr int slices_in_use = 1;

  OPSMITH_DEVICE TensorSums() { pin_sums(); }

  OPSMITH_DEVICE static void slice_has_arrived() { publish_copies(); }

  OPSMITH_DEVICE void start(uint32_t a_slice, uint32_t b_slice) {
    a_slice += threadIdx.x / warpgroup_threads * panel_bytes;
    begin_products();
#pragma unroll
    for (int step = 0; step < slice_steps; ++step) {
      start_product<Element, a_major == Major::mn, b_major == Major::mn>(
          sums_, describe<a_major>(a_slice, step), describe<b_major>(b_slice, step));
    }
    commit_products();
  }

  OPSMITH_DEVICE static void wait_for_earlier_slices() { wait_for_products<slices_in_use>(); }

  OPSMITH_DEVICE void wait() {
    wait_for_products<0>();
    pin_sums();
  }

  template <class Visit>
  OPSMITH_DEVICE void for_each_pair(const Visit& visit) const {
    const int lane = threadIdx.x % warp_lanes;
    const int first_row = threadIdx.x / warp_lanes * 16 + lane / 4;
#pragma unroll
    for (int pair = 0; pair < tile_columns / 4; ++pair)
      visit(first_row + pair % 2 * 8, pair / 2 * 8 + lane % 4 * 2, &sums_[2 * int64_t{pair}]);
  }

 private:
  /// The matrix descriptor of one step of a slice. Its fields count in units of 16 bytes.
  template <Major major>
  OPSMITH_DEVICE static uint64_t describe(uint32_t slice, int step) {
    constexpr uint64_t to_next_panel = major == Major::k ? 1 : panel_bytes / 16;
    constexpr uint64_t to_next_eight_lines = 8 * slice_bytes / 16;
    constexpr uint64_t swizzle_of_128_bytes = 1;
    constexpr int to_next_step = major == Major::k ? step_bytes : panel_bytes / slice_steps;
    const uint32_t start = (slice % (1 << 18) + step * to_next_step) / 16;
    return start | to_next_panel << 16 | to_next_eight_lines << 32 | swizzle_of_128_bytes << 62;
  }

  OPSMITH_DEVICE void pin_sums() {
#pragma unroll
    for (uint32_t& sum : sums_) pin(sum);
  }

  uint32_t sums_[tile_columns / 2] = {};
};

}  // namespace opsmith::gpu
