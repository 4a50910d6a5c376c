#pragma once

#include <algorithm>
#include <cstdint>

#include "base/check.h"
#include "base/hash.h"
#include "base/prefetch.h"

namespace opsmith::ops::serving {

enum Statistic : uint8_t {
  calls,
  requested,
  distinct,
  distinct_misses,
  conflict_misses,
  lookup_misses
};

inline void check_statistics(const Check& check, const View& statistics) {
  if (statistics.present()) check.output("uvm_cache_stats", statistics, DType::int32, {6});
}

/// Wraps around, as counters do.
inline void add_to(const View& statistics, Statistic which, int64_t count) {
  if (statistics.present()) statistics.as<uint32_t>()[which] += static_cast<uint32_t>(count);
}

/// Which linear index is where.
class Sets {
 public:
  Sets(const Check& check, const ConstView& residents) : residents_(residents.as<int64_t>()) {
    check.rank("lxu_cache_state", residents, 2);
    check.output("lxu_cache_state", residents, DType::int64, residents.shape());
    check.that(residents.elements() > 0 && residents.elements() <= INT32_MAX,
               "lxu_cache_state must have from 1 to 2^31 - 1 entries, got shape {}",
               residents.shape());
    count_ = residents.size(0);
    ways_ = residents.size(1);
  }

  int64_t count() const { return count_; }
  int64_t ways() const { return ways_; }
  int64_t set_of(int64_t index) const {
    return static_cast<int64_t>(mix64(index) % static_cast<uint64_t>(count_));
  }

  /// Calls `found(i, location)` with the location of each of `indices` [begin, end), or -1.
  template <class Indices, class Found>
  void find(const Indices& indices, int64_t begin, int64_t end, const Found& found) const {
    constexpr int64_t distance = 8;
    for (int64_t i = begin; i < end; ++i) {
      prefetch(residents_ + set_of(indices[std::min(i + distance, end - 1)]) * ways_, ways_ * 8);
      const int64_t* set = residents_ + set_of(indices[i]) * ways_;
      const int64_t* way = std::find(set, set + ways_, indices[i]);
      found(i, way == set + ways_ || indices[i] < 0 ? -1 : way - residents_);
    }
  }

 private:
  const int64_t* residents_;
  int64_t count_;
  int64_t ways_;
};

}  // namespace opsmith::ops::serving
