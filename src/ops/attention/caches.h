#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "base/check.h"

namespace opsmith::ops::attention {

/// Both are [blocks, block_size, heads, width], and may differ in width.
inline void check_caches(const Check& check, const ConstView& keys, const ConstView& values) {
  check.rank("key_cache", keys, 4);
  check.rank("value_cache", values, 4);
  check.shape("value_cache", values, {keys.size(0), keys.size(1), keys.size(2), values.size(3)});
  check.contiguous_rows("key_cache", keys);
  check.contiguous_rows("value_cache", values);
}

/// Indices with their positions in the caller's list, sorted. Memory follows the list, not the
/// cache.
class Destinations {
 public:
  void add(int64_t index, int64_t position) { sorted_.emplace_back(index, position); }

  void check_distinct(const Check& check, std::string_view name) {
    std::ranges::sort(sorted_);
    const auto twice = std::ranges::adjacent_find(sorted_, {}, &Entry::first);
    if (twice == sorted_.end()) return;
    check.fail("{} {} is given twice, at positions {} and {}", name, twice->first, twice->second,
               twice[1].second);
  }

  bool contains(int64_t index) const {
    return std::ranges::binary_search(sorted_, index, {}, &Entry::first);
  }

 private:
  using Entry = std::pair<int64_t, int64_t>;
  std::vector<Entry> sorted_;
};

}  // namespace opsmith::ops::attention
