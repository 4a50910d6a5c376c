#pragma once

#include <cstdint>
#include <vector>

#include "ops/embedding/dynamic/id_map.h"
#include "ops/embedding/dynamic/table_ids.h"

namespace opsmith::ops::embedding {

/// Counts the ids that have no row yet. A record's score is the id's last lookup, and its tiebreak
/// is its count. A sketch would be smaller, but its counts are too high, which admits ids early.
class WaitingIds {
 public:
  explicit WaitingIds(int64_t capacity) : capacity_(capacity) {}

  struct Tally {
    std::vector<int32_t> rows;    ///< Each id's row here, or -1.
    std::vector<int64_t> counts;  ///< Its occurrences, with this batch's.
  };
  Tally tally(const DistinctIds& batch) const;
  /// Forgets the ids whose counts have reached `min_count`, and keeps the others'.
  void record(const DistinctIds& batch, const Tally& tally, int64_t min_count, uint32_t lookup);

  IdMap map{true, false};

 private:
  int64_t capacity_;
};

}  // namespace opsmith::ops::embedding
