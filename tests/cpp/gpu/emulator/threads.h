#pragma once

// Runs a GPU kernel's source on the CPU. Blocks run one after another, and a block's threads are
// fibers. Each runs until it has to meet others, so a missing barrier shows as a wrong result. The
// order of blocks and of threads reverses from one launch to the next.

#include <cstdint>

#pragma GCC visibility push(default)
namespace opsmith::emulator {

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

void meet_block();
/// Waits for these lanes of the warp. Returns each lane's `value`, or all ones if it was left out.
const uint64_t* meet_lanes(uint32_t lanes, uint64_t value);

/// Returns false if some threads waited for others that never came.
bool run_grid(void (*kernel)(const void*), const void* arguments, Index grid, unsigned threads);

}  // namespace opsmith::emulator
#pragma GCC visibility pop
