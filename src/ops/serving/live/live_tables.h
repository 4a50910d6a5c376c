#pragma once

// A program's tables while they are served: the rows that they began with, and over those what
// deltas have changed. A row in the process's own memory is overwritten. One in a file is not,
// since a copy of its page would take many times its size, and could never be dropped.

#include <cstdint>
#include <memory>
#include <shared_mutex>
#include <span>
#include <vector>

#include "ops/serving/live/base_rows.h"
#include "ops/serving/live/overlay.h"
#include "ops/serving/tables.h"

namespace opsmith::ops::serving {

/// What a delta does to one table. No id is in it twice.
struct RowChanges {
  std::span<const int64_t> ids;
  Rows rows;
  std::span<const int64_t> evicted;
};

/// Any number of threads may read. `apply`, `ids_of` and `copy_rows` must take turns.
class LiveTables {
 public:
  explicit LiveTables(BaseRows base);

  const BaseRows& base() const { return base_; }

  /// Takes the addresses that `base().locate` gave for a run, and brings them up to date. Then it
  /// calls `use()`, during which none of those rows changes.
  void read(const IdRun& run, int64_t* addresses, const auto& use) const {
    const std::shared_lock lock(lock_);
    if (const auto& overlay = overlays_[run.table]) {
      overlay->find(run.ids, run.begin, run.end, [&](int64_t i, const std::byte* row) {
        addresses[i] = row == nullptr ? no_row : address_as_id(row);
      });
    }
    use();
  }

  /// There is an entry for each table. If it throws, no row has changed.
  void apply(const Context& context, std::span<const RowChanges> changes);

  /// The ids of a keyed table that have rows.
  std::vector<int64_t> ids_of(int64_t table) const;
  /// `out` has a row for each id of the run. One that has none in the table gets zero bytes.
  void copy_rows(const Context& context, const IdRun& run, const Rows& out) const;

 private:
  /// Some ids of one table, with the new row of each, or null if it is evicted.
  struct Edits {
    std::vector<int64_t> ids;
    std::vector<const std::byte*> rows;
    std::vector<int64_t> base_rows;  ///< The number of each one's row in the base, or -1.
  };

  /// Whether an edit leaves an entry in the overlay.
  bool overlays(const Edits& edits, size_t i) const;
  Edits prepare(const Context& context, int64_t table, const RowChanges& changes);
  void commit(int64_t table, const Edits& edits, size_t begin, size_t end);

  BaseRows base_;
  std::vector<std::unique_ptr<Overlay>> overlays_;  ///< Null until a table needs one.
  mutable ReadMostlyLock lock_;
  ForkGuard hold_rows_ = hold_during_fork(lock_);
};

}  // namespace opsmith::ops::serving
