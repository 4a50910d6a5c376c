#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "base/read_mostly_lock.h"
#include "ops/serving/update.h"
#include "ops/store/format.h"
#include "ops/store/hot_rows.h"
#include "opsmith/store.h"

namespace opsmith::store {

/// The rows of a file's arrays: from the updates, else the cache, else the file.
///
/// A key numbers the rows of all arrays, remappings included. The cache holds only what the file
/// does, and updates lie over both, so an update never has to reach into the cache.
class RowSource {
 public:
  RowSource(File file, const Contents& contents, int64_t cache_bytes);

  int64_t weight_key(int64_t table, int64_t row) const {
    return arrays_[2 * table].first_key + row;
  }
  int64_t remapping_key(int64_t table, int64_t id) const {
    return arrays_[2 * table + 1].first_key + id;
  }

  /// Replaces each key but -1 with the address of a copy of its row, in the returned buffer.
  Buffer fetch(const Context& context, std::span<int64_t> keys);

  /// Sets the row of each key but -1. Returns how many there were.
  int64_t update(int64_t table, std::span<const int64_t> keys, const serving::NewRows& rows);
  DiskEmbeddings::Updates updates_of(int64_t table) const;
  void save(const std::string& path);
  DiskStatistics statistics() const;

 private:
  struct Array {
    int64_t first_key;
    int64_t row_bytes;
    int64_t value_bytes;  ///< Without the padding.
    HotRows* cache;
  };
  /// The file in use. A save replaces it, while lookups may still be reading the old one.
  struct Generation {
    File file;
    Contents contents;
    const Extent& extent(int64_t array) const;
  };
  struct Update {
    int64_t id;
    int64_t offset;  ///< In `updated_bytes_`.
  };
  struct Wanted;
  struct Read;

  void make_caches(int64_t budget);
  int64_t array_of(int64_t key) const;
  void copy_from_memory(std::span<Wanted> wanted);
  std::vector<Read> plan_reads(const Generation& generation, std::span<const Wanted> misses) const;
  void read_misses(const Context& context, const Generation& generation,
                   std::span<const Wanted> misses);

  std::vector<Array> arrays_;  ///< Each table's weight, then its remapping.
  std::vector<HotRows> caches_;

  /// Held by an update or a save. The lock below it guards what they change.
  mutable std::mutex writer_;
  mutable ReadMostlyLock lock_;
  std::shared_ptr<const Generation> generation_;
  std::unordered_map<int64_t, Update> updates_;
  std::vector<std::byte> updated_bytes_;

  std::atomic<int64_t> hits_ = 0, misses_ = 0, reads_ = 0;
};

}  // namespace opsmith::store
