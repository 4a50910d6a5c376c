#pragma once

// Finds the rows with the least keys, exactly, without any work when a row is used.
//
// It is a tree in which each node holds a lower bound of the keys of the rows below it. Using a row
// only ever raises its key, so the bounds stay true although nobody updates them. A search descends
// to the rows whose bounds are least, and corrects the bounds that it finds to be stale. A list in
// order of use would instead cost three more cache misses for every id of every batch.

#include <array>
#include <cstdint>
#include <vector>

#include "ops/embedding/dynamic/id_index.h"
#include "opsmith/function_ref.h"

namespace opsmith::ops::embedding {

class LeastRows {
 public:
  enum class By : uint8_t { score, tiebreak };
  /// The key of a vacant row.
  static constexpr uint64_t never = UINT64_MAX;

  explicit LeastRows(By order)
      : ignored_(order == By::score ? 0 : uint64_t{IdRecord::vacant} << 32) {}

  uint64_t key_of(uint32_t score, uint32_t tiebreak) const {
    return uint64_t{score} << 32 | tiebreak | ignored_;
  }

  void reserve(int64_t rows);
  /// Tells the tree of a row that is new, or whose key has fallen.
  void lower(const IdRecord* records, int64_t row);

  /// Appends up to `count` of the first `extent` rows to `taken`, by key and then by number, and
  /// forgets them. It passes over keys above `limit`, and rows for which `is_held` is true.
  void take(IdRecord* records, int64_t extent, int64_t count, uint64_t limit,
            FunctionRef<bool(int32_t)> is_held, std::vector<int32_t>& taken);

  static int64_t bytes(int64_t rows) { return rows * 8 / (fan_out - 1); }

 private:
  static constexpr int64_t fan_out = 16;
  static constexpr int max_levels = 8;

  /// Stored inverted, so that memory that has never been written means "no rows".
  struct Bound {
    uint64_t get() const { return ~inverted; }
    void set(uint64_t key) { inverted = ~key; }
    uint64_t inverted;
  };

  uint64_t key_of(const IdRecord& record) const { return key_of(record.score, record.tiebreak); }
  void descend(int top, uint64_t key, int64_t most);
  void refresh(int top);

  uint64_t ignored_;
  std::array<GrowingArray<Bound>, max_levels> levels_;  ///< Level 0 has a node for 16 rows.
  std::array<std::vector<int32_t>, max_levels> visited_;
};

}  // namespace opsmith::ops::embedding
