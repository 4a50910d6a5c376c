#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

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
  using Entry = std::pair<int64_t, int64_t>;

  /// `room` has an entry for each call of `add`.
  explicit Destinations(Entry* room) : first_(room), end_(room) {}

  void add(int64_t index, int64_t position) { std::construct_at(end_++, index, position); }

  void check_distinct(const Check& check, std::string_view name) {
    std::sort(first_, end_);
    const Entry* twice = std::ranges::adjacent_find(first_, end_, {}, &Entry::first);
    if (twice == end_) return;
    check.fail("{} {} is given twice, at positions {} and {}", name, twice->first, twice->second,
               twice[1].second);
  }

  bool contains(int64_t index) const {
    return std::ranges::binary_search(first_, end_, index, {}, &Entry::first);
  }

 private:
  Entry* first_;
  Entry* end_;
};

}  // namespace opsmith::ops::attention
