#pragma once

// One table that grows and forgets. A row's record has its last lookup or its uses as the score,
// and its last step as the tiebreak.

#include <cstdint>
#include <span>
#include <vector>

#include "ops/embedding/dynamic/row_storage.h"
#include "ops/embedding/dynamic/waiting_ids.h"

namespace opsmith::ops::embedding {

/// One table's rows in a batch whose update may be still to come.
struct HeldBatch {
  const int32_t* rows;
  const IdRanges* ranges;
  uint32_t step;  ///< All those rows were used in this step or later.
};

/// One table's part in a lookup.
struct TableLookup {
  IndexArray ids;
  const int32_t* uses;  ///< Null for one each.
  int32_t* rows;
  const IdRanges* ranges;
  uint32_t step;
  std::vector<HeldBatch> held;  ///< This batch, and the earlier ones that are still held.
};

/// Rows that have just been given to these ids.
struct FreshRows {
  std::vector<int64_t> ids;
  std::vector<int32_t> rows;
};

class DynamicTable {
 public:
  DynamicTable(const DynamicTableOptions& table, const DynamicEmbeddingOptions& options);

  const DynamicTableOptions& options() const { return options_; }
  const RowStorage& storage() const { return storage_; }
  EmbeddingTable view() const;
  DynamicTableStatistics statistics() const;

  /// These write the rows of a range of ids, and return how many have none. Any number of calls
  /// may run at once. The second also notes the uses, and must be followed by `admit`.
  int64_t find(IndexArray ids, IdRange range, int32_t* rows) const;
  int64_t find_and_use(const TableLookup& lookup, IdRange range) const;
  /// For a frozen table. It notes only the step.
  void find_and_keep(const TableLookup& lookup, IdRange range) const;

  /// Throws if the lookup cannot be admitted. It writes only to the lookup's rows.
  void check_room(const Check& check, const TableLookup& lookup);
  /// Gives rows to the `missing` ids that have earned one. The caller starts them afresh.
  FreshRows admit(const TableLookup& lookup, int64_t missing);

  std::vector<int64_t> ids() const;
  DynamicTableSizes state_sizes() const;
  void save(const Check& check, const Context& context, DynamicTableState& state) const;
  /// For a table that is still empty.
  void restore(const Check& check, const Context& context, const DynamicTableState& state);

 private:
  /// Under lfu. A count that has reached it is no longer written, so threads do not contend for it.
  static constexpr uint32_t max_uses = 255;

  int64_t max_rows() const { return options_.max_rows.value_or(max_dynamic_rows); }
  bool counts_uses() const { return options_.eviction == Eviction::lfu; }
  uint32_t next_lookup() const { return static_cast<uint32_t>(counters_.lookups + 1); }
  void make_room(const TableLookup& lookup, int64_t newcomers);
  void age(const TableLookup& lookup);
  void check_state(const Check& check, const DynamicTableState& state,
                   const DynamicTableSizes& sizes) const;
  void copy_rows(const Context& context, const EmbeddingTable& packed, bool saving) const;

  DynamicTableOptions options_;
  IdMap map_;
  WaitingIds waiting_;
  RowStorage storage_;
  DynamicTableCounters counters_;
  GrowingArray<uint64_t> held_bits_;  ///< All zero between calls.
};

}  // namespace opsmith::ops::embedding
