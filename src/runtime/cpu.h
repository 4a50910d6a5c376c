#pragma once

#include <cstdint>

#include "opsmith/isa.h"

namespace opsmith {

/// Whether the CPU has the level's instructions and the operating system saves its registers.
bool cpu_runs(Isa isa);

/// In bytes: a core's second-level cache, and the last level.
struct CacheSizes {
  int64_t second;
  int64_t shared;
};
const CacheSizes& cache_sizes();

}  // namespace opsmith
