#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/fork_guard.h"
#include "ops/serving/store/hot_rows.h"
#include "ops/serving/store/save.h"
#include "ops/serving/update.h"
#include "opsmith/store.h"
#include "runtime/read_mostly_lock.h"

namespace opsmith::ops::serving {

/// The rows of a file's arrays: from the updates, else the cache, else the file.
///
/// A key numbers the rows of all arrays, remappings included. The cache holds only what the file
/// does, and updates lie over both, so an update never has to reach into the cache.
class RowSource {
 public:
  /// The rows that were updated since the file was written, by key.
  struct Updates {
    struct Entry {
      int64_t id;
      int64_t offset;  ///< In `bytes`.
    };
    std::unordered_map<int64_t, Entry> entries;
    std::vector<std::byte> bytes;
  };

  RowSource(SharedFile file, Updates updates, int64_t cache_bytes);

  int64_t weight_key(int64_t table, int64_t row) const {
    return arrays_[2 * table].first_key + row;
  }
  int64_t remapping_key(int64_t table, int64_t id) const {
    return arrays_[2 * table + 1].first_key + id;
  }

  /// Replaces each key but -1 with the address of a copy of its row, in the returned buffer.
  Buffer fetch(const Context& context, std::span<int64_t> keys);

  /// A raw id, and where its row is to be noted.
  struct Sought {
    int64_t table;
    int64_t id;
    int64_t* row;
  };
  /// As `find_hashed_ids`, with the reads of all the ids queued together. It checks that the
  /// rows exist in `tables`, which are the file's.
  void find_raw_ids(const Check& check, const Context& context, Tables tables,
                    std::vector<Sought> sought);

  /// Sets the row of each key but -1. Returns how many there were.
  int64_t update(int64_t table, std::span<const int64_t> keys, const NewRows& rows);
  void save(const Path& path);

  SharedFile file() const;
  /// The file and the updates that lie over it, at one moment.
  std::pair<SharedFile, Updates> snapshot() const;
  /// The table and the row that a key of a weight stands for.
  std::pair<int64_t, int64_t> row_of_key(int64_t key) const;
  DiskStatistics statistics() const;

 private:
  struct Array {
    int64_t first_key;
    int64_t row_bytes;
    int64_t value_bytes;  ///< Without the padding.
    HotRows* cache;
    IdSearch search{};  ///< If it holds hashed ids.
  };
  class Saving;
  struct Wanted;
  struct Read;

  void make_caches(int64_t budget);
  int64_t array_of(int64_t key) const;
  void copy_from_memory(std::span<Wanted> wanted);
  std::vector<Read> plan_reads(const StoredFile& file, std::span<const Wanted> misses) const;
  void read_misses(const Context& context, const StoredFile& file, std::span<const Wanted> misses);

  std::vector<Array> arrays_;  ///< Each table's weight, then its remapping.
  std::vector<HotRows> caches_;

  /// Held by an update or a save. The lock below it guards what they change.
  mutable std::mutex writer_;
  mutable ReadMostlyLock lock_;
  /// A save replaces it, while lookups may still be reading the old one.
  SharedFile file_;
  /// The file that was opened, while `file_` is a save under another name. It is closed, so that
  /// deleting it frees its space.
  std::optional<Origin> opened_;
  Updates updates_;
  /// Whenever `lock_` is free, the rows are whole and no thread is inside a cache. So a fork waits
  /// only for that lock, and not for the rest of a save.
  ForkGuard hold_rows_ = hold_during_fork(lock_);
  ForkGuard free_writer_{{.in_child = [this] { std::construct_at(&writer_); }}};

  std::atomic<int64_t> hits_ = 0, misses_ = 0, reads_ = 0;
};

}  // namespace opsmith::ops::serving
