#pragma once

// The rows that a program's tables began with, wherever they lie.

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "ops/serving/store/row_source.h"
#include "opsmith/table.h"

namespace opsmith::ops::serving {

void check_table(const Check& check, const Table& table);
/// Checks that the ids of both lists are the table's, and that none is given twice.
void check_ids_of(const Check& check, const Table& table, std::vector<int64_t> ids,
                  std::span<const int64_t> evicted = {});
/// Just what `EncodedRows` and `pooling_bytes` read.
QuantizedTable without_rows(const Table& table);

/// The ids [begin, end) of a list, which are all for one table. In a table that has an `id_count`
/// they are below it, or are -1 for no row.
struct IdRun {
  int64_t table;
  IndexArray ids;
  int64_t begin;
  int64_t end;
};

class BaseRows {
 public:
  /// Copies the rows.
  BaseRows(const Check& check, const Context& context, std::span<const Table> tables,
           std::span<const TableRows> rows);
  /// Only `TablePlace::memory` reads any of the rows.
  BaseRows(const SharedFile& file, TablePlace placement, int64_t cache_bytes);

  /// On disk they have no addresses.
  Tables views() const { return views_; }
  /// Whether the rows are in memory of their own, where a delta may overwrite them.
  bool writable() const { return file_ == nullptr; }
  /// Fails if somebody has written into the file that the rows are still in.
  void check_unchanged() const;

  /// Sets `rows[i]` to the number of each id's row, or to -1.
  void find(const Context& context, std::span<const IdRun> runs, int64_t* rows) const;
  /// The same with addresses. Rows on disk are copied into the result.
  Buffer locate(const Context& context, std::span<const IdRun> runs, int64_t* addresses) const;
  /// Those of a keyed table, in the order of their rows.
  std::vector<int64_t> ids_of(int64_t table) const;

 private:
  /// Gives addresses to the views.
  void allocate();
  Buffer fetch(const Context& context, std::span<const IdRun> runs, int64_t* addresses) const;

  std::vector<std::string> names_;
  std::vector<QuantizedTable> views_;
  Buffer memory_;
  SharedFile file_;
  Mapping mapping_;
  std::unique_ptr<RowSource> disk_;
};

}  // namespace opsmith::ops::serving
