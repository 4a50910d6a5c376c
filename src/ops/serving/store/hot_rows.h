#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

#include "base/file.h"
#include "base/prefetch.h"

namespace opsmith::ops::serving {

/// A fixed number of copies of equally long rows, by key, which any threads may use at once.
///
/// A key hashes to one cache line of eight entries. Each holds a key and a small count of uses.
/// A newcomer replaces the least used, and ages the others by what that one had. So rows seen
/// once pass through a single way, and a scan cannot flush the rows in steady use.
class HotRows {
 public:
  /// Takes at most `budget` bytes, and no more than it needs for `rows` rows.
  HotRows(int64_t row_bytes, int64_t rows, int64_t budget);

  /// The budget at which nearly all of that many rows find room.
  static int64_t bytes_for(int64_t row_bytes, int64_t rows);
  int64_t bytes() const;

  /// Two steps of prefetching for `read`, to be taken some keys apart.
  void prefetch_entries(int64_t key) const;
  void prefetch_row(int64_t key) const;
  /// Copies the row to `to`, if it is here, and counts `uses` of it.
  bool read(int64_t key, int64_t uses, std::byte* to);
  void insert(int64_t key, int64_t uses, const std::byte* row);
  /// Overwrites the row, if it is here.
  void refresh(int64_t key, const std::byte* row, int64_t bytes);

 private:
  struct alignas(cache_line) Stripe {
    std::mutex mutex;
  };

  int64_t set_of(int64_t key) const;
  /// The entry's number, or -1.
  int64_t find(int64_t set, int64_t key) const;
  std::mutex& mutex_of(int64_t set) { return stripes_[set & (std::ssize(stripes_) - 1)].mutex; }
  std::byte* row_at(int64_t entry) const;

  int64_t row_bytes_;
  int64_t sets_;
  Mapping memory_;
  std::vector<Stripe> stripes_;
};

}  // namespace opsmith::ops::serving
