#pragma once

// Runs a GPU kernel's source on the CPU. Blocks run one after another, and a block's threads are
// fibers. Each runs until it has to meet others, so a missing barrier shows as a wrong result. The
// order of blocks and of threads reverses from one launch to the next.

#include <cstddef>
#include <cstdint>
#include <span>

#pragma GCC visibility push(default)
namespace opsmith::emulator {

inline constexpr int most_shared_bytes = 227 << 10;

struct Index {
  unsigned x;
  unsigned y;
};

struct Place {
  Index thread;
  Index block;
  Index grid;
};

/// Of the fiber that is running.
extern Place place;

/// The shared memory that the launch asked for, which each block finds full of NaNs.
extern std::span<std::byte> launch_memory;

/// Waits for the whole block. Returns whether any thread's `vote` was true.
bool meet_block(bool vote);
/// Waits for these lanes of the warp. Returns each lane's `value`, or all ones if it was left out.
const uint64_t* meet_lanes(uint32_t lanes, uint64_t value);

/// Returns false if some threads waited for others that never came.
bool run_grid(void (*kernel)(const void*), const void* arguments, Index grid, unsigned threads,
              unsigned shared_bytes);

}  // namespace opsmith::emulator
#pragma GCC visibility pop
