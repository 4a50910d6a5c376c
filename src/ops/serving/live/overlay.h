#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/index_array.h"
#include "ops/embedding/dynamic/id_index.h"

namespace opsmith::ops::serving {

/// What deltas have changed in one table and could not write in place: new rows, and marks on the
/// ids that have lost theirs. It grows a little at a time, so no call takes longer for its size.
class Overlay {
 public:
  /// A call may name at most so many ids.
  static constexpr int64_t block = 256;

  explicit Overlay(int64_t row_bytes) : row_bytes_(row_bytes) {}

  /// Calls `found(i, row)` for those of the ids [begin, end) that are here. The row of an id that
  /// is marked as evicted is null.
  template <class Found>
  void find(IndexArray ids, int64_t begin, int64_t end, const Found& found) const {
    if (size() == 0) return;
    ids.visit([&](const auto* typed) {
      index_.find(records_.data(), typed + begin, end - begin, [&](int64_t i, int32_t slot) {
        if (slot >= 0) found(begin + i, records_[slot].score == evicted ? nullptr : row_at(slot));
      });
    });
  }
  /// Calls `found(id)` for each id that has a row here.
  void for_each_id(const auto& found) const {
    for (int64_t slot = 0; slot < slots_; ++slot) {
      if (records_[slot].score == has_row) found(records_[slot].id);
    }
  }
  int64_t size() const { return slots_ - free_count_; }

  /// After it, `put` allocates nothing until so many ids are here.
  void reserve(int64_t ids);
  /// Makes the system supply the memory for so many ids. Readers may go on meanwhile.
  void touch(int64_t ids);
  /// Gives each id a copy of its row, or a mark if that is null.
  void put(std::span<const int64_t> ids, const std::byte* const* rows);
  void erase(std::span<const int64_t> ids);

 private:
  /// What the `score` of a slot's record says of it.
  enum State : uint32_t { vacant, has_row, evicted };

  std::byte* row_at(int64_t slot) const { return rows_.data() + slot * row_bytes_; }

  int64_t row_bytes_;
  embedding::IdIndex index_;
  GrowingArray<embedding::IdRecord> records_;
  GrowingMemory rows_;
  GrowingArray<int32_t> free_slots_;
  int64_t slots_ = 0, free_count_ = 0;
};

}  // namespace opsmith::ops::serving
