#pragma once

#include <cstdint>
#include <string>

namespace opsmith {

/// In bytes: a core's second-level cache, and the last level.
struct CacheSizes {
  int64_t second;
  int64_t shared;
};

/// This machine's, or common sizes where the system does not say.
const CacheSizes& cache_sizes();

/// What Linux lists in a CPU's folder, such as /sys/devices/system/cpu/cpu0. A size that it does
/// not list is zero. Cores that share a second-level cache each get an equal part of it.
CacheSizes listed_cache_sizes(const std::string& cpu_folder);

}  // namespace opsmith
