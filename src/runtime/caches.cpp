#include "runtime/caches.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <fstream>

namespace opsmith {
namespace {

/// The first value in the file, or an empty one if there is none.
template <class T>
T listed_value(const std::string& path) {
  T value{};
  std::ifstream(path) >> value;
  return value;
}

/// How many CPUs a mask such as "0000,0000000f" names, and at least one.
int64_t cpus_in_mask(const std::string& path) {
  std::ifstream file(path);
  int64_t cpus = 0;
  for (uint32_t word = 0; file >> std::hex >> word; file.ignore()) cpus += std::popcount(word);
  return std::max<int64_t>(cpus, 1);
}

/// Only on x86 does the C library know the sizes.
CacheSizes reported_cache_sizes() {
#if defined(__x86_64__) && defined(_SC_LEVEL2_CACHE_SIZE)
  return {sysconf(_SC_LEVEL2_CACHE_SIZE), sysconf(_SC_LEVEL3_CACHE_SIZE)};
#else
  // Where cores differ, the first is usually a small one, and blocks that fit it fit the others.
  return listed_cache_sizes("/sys/devices/system/cpu/cpu0");
#endif
}

}  // namespace

CacheSizes listed_cache_sizes(const std::string& cpu_folder) {
  const int64_t threads_of_a_core = cpus_in_mask(cpu_folder + "/topology/thread_siblings");
  CacheSizes sizes{0, 0};
  for (int index = 0;; ++index) {
    const std::string cache = cpu_folder + "/cache/index" + std::to_string(index);
    const int level = listed_value<int>(cache + "/level");
    if (level == 0) return sizes;
    if (level == 1 || listed_value<std::string>(cache + "/type") == "Instruction") continue;
    const int64_t bytes = listed_value<int64_t>(cache + "/size") * 1024;  // Such as "1024K".
    const int64_t cores = cpus_in_mask(cache + "/shared_cpu_map") / threads_of_a_core;
    if (level == 2) sizes.second = bytes / std::max<int64_t>(cores, 1);
    // A private second level is not the last one: servers often leave their system cache unlisted.
    if (level > 2 || cores > 1) sizes.shared = std::max(sizes.shared, bytes);
  }
}

const CacheSizes& cache_sizes() {
  // The system reports a whole socket's last level, of which a core can count on only so much.
  constexpr int64_t most_shared = 32 << 20;
  static const CacheSizes sizes = [=] {
    const auto [second, shared] = reported_cache_sizes();
    return CacheSizes{second > 0 ? second : 512 << 10,
                      shared > 0 ? std::min(shared, most_shared) : most_shared};
  }();
  return sizes;
}

}  // namespace opsmith
