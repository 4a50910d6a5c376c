#pragma once

// A batch of raw ids, table by table.

#include <cstdint>
#include <span>
#include <vector>

#include "ops/common/contiguous.h"
#include "ops/embedding/tables.h"

namespace opsmith::ops::embedding {

/// Consecutive positions in a batch's ids.
struct IdRange {
  int64_t begin;
  int64_t end;
};
using IdRanges = std::vector<IdRange>;

inline int64_t total_of(const IdRanges& ranges) {
  int64_t total = 0;
  for (const auto& [begin, end] : ranges) total += end - begin;
  return total;
}

/// A batch whose shapes and offsets have been checked.
struct TableIds {
  TableIds(const Check& check, const Context& context, const Shapes& tables,
           const EmbeddingBatch& batch, const EmbeddingOptions& options);

  Contiguous ids;
  int64_t first_id;              ///< The ids before this position are in no bag.
  std::vector<IdRanges> ranges;  ///< For each table, where its ids are.
};

/// Numbers ids in the order of their first occurrence, and adds up their uses.
class DistinctIds {
 public:
  /// For up to so many calls of `add`.
  explicit DistinctIds(int64_t most);

  int32_t add(int64_t id, int64_t use_count);

  std::vector<int64_t> ids;
  std::vector<int32_t> uses;  ///< They stop at the greatest int32.

 private:
  std::vector<int32_t> slots_;
};

}  // namespace opsmith::ops::embedding
