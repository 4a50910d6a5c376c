#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/check.h"
#include "ops/embedding/dynamic/id_index.h"
#include "ops/embedding/dynamic/least_rows.h"

namespace opsmith::ops::embedding {

/// Gives each id a row number, keeps a record for each row, and drops rows in the records' order.
/// Which row an id gets depends only on the calls so far. A record's numbers may only be raised.
class IdMap {
 public:
  /// The flags say in which orders rows can be dropped.
  IdMap(bool by_score, bool by_tiebreak);

  int64_t size() const { return extent_ - std::ssize(free_rows_); }
  /// All rows are below this.
  int64_t extent() const { return extent_; }
  IdRecord* records() const { return records_.data(); }
  std::span<const int32_t> free_rows() const { return free_rows_; }
  int64_t bytes() const;

  template <class Id, class Found>
  void find(const Id* ids, int64_t count, const Found& found) const {
    index_.find(records(), ids, count, found);
  }

  /// Makes room for so many rows in all, so that `insert` cannot fail.
  void reserve(int64_t rows);
  /// Takes ids that are distinct and have no row, and returns their rows.
  std::vector<int32_t> insert(std::span<const IdRecord> records);
  void erase(std::span<const int32_t> rows);

  /// These drop rows that are not held, and return how many. The first drops up to `count` whose
  /// scores are below a limit, least first, and the second all whose tiebreaks are.
  int64_t drop_by_score(int64_t count, uint32_t limit, FunctionRef<bool(int32_t)> is_held);
  int64_t drop_by_tiebreak(uint32_t limit, FunctionRef<bool(int32_t)> is_held);

  void halve_scores();

  /// Calls `body(i, row)` for the rows that have an id, in order.
  void for_each_row(FunctionRef<void(int64_t, int64_t)> body) const;
  /// Fills an empty map as `for_each_row` and `free_rows` showed one. Throws if they cannot have.
  void restore(const Check& check, int64_t count, FunctionRef<IdRecord(int64_t)> record,
               std::span<const int64_t> free_rows);

 private:
  int64_t drop(LeastRows& order, int64_t count, uint64_t limit, FunctionRef<bool(int32_t)> is_held);
  void add_to_orders(int64_t row);

  IdIndex index_;
  GrowingArray<IdRecord> records_;
  int64_t extent_ = 0;
  std::vector<int32_t> free_rows_;
  std::optional<LeastRows> by_score_;
  std::optional<LeastRows> by_tiebreak_;
};

}  // namespace opsmith::ops::embedding
