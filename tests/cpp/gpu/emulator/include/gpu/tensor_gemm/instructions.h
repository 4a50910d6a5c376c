#pragma once

// What each instruction in src/gpu/tensor_gemm/instructions.h does, as the PTX manual defines it.
//
// Asynchronous ones take effect at the worst time that the manual allows. A copy spoils its
// destination when it starts, and fills it only when it is waited for. In a warpgroup's product,
// even warps read shared memory at the start and odd ones at the wait.

#include "gpu/dialect.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <deque>
#include <functional>
#include <type_traits>
#include <vector>

#include "base/half.h"
#include "base/unaligned.h"

namespace opsmith::gpu {
namespace {

/// One thread's work that has started, in the groups that it has committed and then an open one.
class Pending {
 public:
  void add(std::function<void()> work) { groups_.back().push_back(std::move(work)); }
  void commit() { groups_.emplace_back(); }
  void finish_all_but(size_t groups) {
    for (; groups_.size() > groups + 1; groups_.pop_front()) {
      for (const auto& work : groups_.front()) work();
    }
  }

 private:
  std::deque<std::vector<std::function<void()>>> groups_{1};
};

std::array<Pending, block_threads> pending_copies, pending_products;

/// Aborts where a GPU would fault.
inline std::byte* chunk_at(uint32_t address) {
  if (address % 16 != 0 || address + 16 > emulator::launch_memory.size()) std::abort();
  return &emulator::launch_memory[address];
}

/// The 32 bytes of a row that one instruction multiplies.
using StepRow = std::array<std::byte, 32>;

template <class Element>
[[gnu::noinline]] uint32_t add_products(uint32_t sum, const StepRow& a, const StepRow& b) {
  for (size_t at = 0; at < a.size(); at += sizeof(Element)) {
    const auto x = read_unaligned<Element>(&a[at]), y = read_unaligned<Element>(&b[at]);
    if constexpr (std::is_integral_v<Element>) {
      sum += x * y;
    } else {
      sum = bits_of(float_from_bits(sum) + to_float(x) * to_float(y));
    }
  }
  return sum;
}

inline std::byte* launch_shared_memory() { return emulator::launch_memory.data(); }
inline uint32_t shared_address(const std::byte* place) { return place - launch_shared_memory(); }

[[gnu::noinline]] inline void start_copy(uint32_t to, const std::byte* from, int valid = 16) {
  if (valid > 0 && reinterpret_cast<uintptr_t>(from) % 16 != 0) std::abort();
  std::fill_n(chunk_at(to), 16, std::byte{0xff});
  pending_copies[threadIdx.x].add(
      [=] { std::fill_n(std::copy_n(from, valid, chunk_at(to)), 16 - valid, std::byte{0}); });
}
inline void commit_copies() { pending_copies[threadIdx.x].commit(); }
template <int pending>
void wait_for_copies() {
  pending_copies[threadIdx.x].finish_all_but(pending);
}

template <bool transposed>
[[gnu::noinline]] void load_matrices(uint32_t (&to)[4], uint32_t row) {
  const uint64_t* rows = emulator::meet_lanes(~0U, row);
  const unsigned r = threadIdx.x % warp_lanes / 4, c = threadIdx.x % 4 * 2;
  for (unsigned i = 0; i < 4; ++i) {
    const auto element = [&](size_t down, size_t across) -> uint32_t {
      if (transposed) std::swap(down, across);
      return read_unaligned<uint16_t>(chunk_at(rows[down + size_t{8} * i]) + 2 * across);
    };
    to[i] = element(r, c) | element(r, c + 1) << 16;
  }
}

template <class Element>
[[gnu::noinline]] void warp_multiply(uint32_t* sums, const uint32_t (&a)[4], const uint32_t* b) {
  // Lanes 4r to 4r + 3 hold row r: one register has its first 16 bytes, and another the rest.
  const auto gather_rows = [](uint32_t first, uint32_t rest) {
    const uint64_t* of_lane = emulator::meet_lanes(~0U, first | uint64_t{rest} << 32);
    std::array<std::array<uint32_t, 8>, 8> rows;
    for (int lane = 0; lane < warp_lanes; ++lane) {
      rows[lane / 4][lane % 4] = static_cast<uint32_t>(of_lane[lane]);
      rows[lane / 4][4 + lane % 4] = static_cast<uint32_t>(of_lane[lane] >> 32);
    }
    return std::bit_cast<std::array<StepRow, 8>>(rows);
  };
  const std::array a_halves{gather_rows(a[0], a[2]), gather_rows(a[1], a[3])};
  const auto b_rows = gather_rows(b[0], b[1]);
  const unsigned lane = threadIdx.x % warp_lanes;
  for (unsigned i = 0; i < 4; ++i)
    sums[i] =
        add_products<Element>(sums[i], a_halves[i / 2][lane / 4], b_rows[lane % 4 * 2 + i % 2]);
}

inline void publish_copies() {}
inline void begin_products() {}
inline void pin(uint32_t& /*sum*/) {}
inline void commit_products() { pending_products[threadIdx.x].commit(); }
template <int pending>
void wait_for_products() {
  pending_products[threadIdx.x].finish_all_but(pending);
}

/// A row of the matrix that a descriptor with the 128-byte swizzle describes.
inline StepRow described_row(uint64_t descriptor, bool transposed, uint32_t row) {
  if (descriptor >> 62 != 1) std::abort();
  const auto field = [&](int bit) {
    return static_cast<uint32_t>(descriptor >> bit & 0x3fff) * 16;
  };
  const uint32_t start = field(0), leading = field(16), stride = field(32);
  const uint32_t unit = transposed ? 2 : 16;
  StepRow bytes;
  for (uint32_t at = 0; at < bytes.size(); at += unit) {
    const uint32_t k = at / 2;
    uint32_t address = transposed ? row % 64 * 2 + row / 64 * leading + k % 8 * 128 + k / 8 * stride
                                  : row % 8 * 128 + row / 8 * stride + at;
    address += start;
    address ^= address >> 3 & 0x70;
    std::copy_n(chunk_at(address / 16 * 16) + address % 16, unit, &bytes[at]);
  }
  return bytes;
}

template <class Element, bool a_transposed, bool b_transposed, int count>
[[gnu::noinline]] void start_product(uint32_t (&sums)[count], uint64_t a, uint64_t b) {
  const unsigned warp = threadIdx.x / warp_lanes % 4, lane = threadIdx.x % warp_lanes;
  const auto multiply = [=, &sums] {
    const unsigned row = 16 * warp + lane / 4;
    const std::array a_rows{described_row(a, a_transposed, row),
                            described_row(a, a_transposed, row + 8)};
    for (unsigned i = 0; i < count; ++i) {
      const StepRow b_row = described_row(b, b_transposed, i / 4 * 8 + lane % 4 * 2 + i % 2);
      sums[i] = add_products<Element>(sums[i], a_rows[i / 2 % 2], b_row);
    }
  };
  warp % 2 == 0 ? multiply() : pending_products[threadIdx.x].add(multiply);
}

}  // namespace
}  // namespace opsmith::gpu
