#pragma once

// Checking quantized tables, and reading their rows.

#include <span>

#include "base/check.h"
#include "base/index_fault.h"
#include "ops/embedding/tables.h"
#include "opsmith/serving.h"
#include "runtime/read_mostly_lock.h"

namespace opsmith::ops::serving {

using embedding::TableLabel;
using Tables = std::span<const QuantizedTable>;

/// Orders updates of tables in memory with the tasks that read them. There is one for the
/// process, so that a table can be plain bytes, which anybody may own, copy or map.
ReadMostlyLock& rows_lock();

void check_tables(const Check& check, Tables tables);
/// Checks the tables. A shape's row count is the number of ids, pruned ones included.
embedding::Shapes checked_shapes(const Check& check, Tables tables);
/// Checks a cache against `count` ids. Returns whether any table uses it.
bool check_cache(const Check& check, Tables tables, const CachedRows& cache, int64_t count);

inline int64_t id_count(const QuantizedTable& table) {
  return table.remapping.present() ? table.remapping.size(0) : table.rows.size(0);
}
inline int64_t row_bytes(const QuantizedTable& table) {
  return bytes_per_row(table.type.format, table.width);
}
inline IndexArray remapping_of(const QuantizedTable& table) {
  return {table.remapping.data(), table.remapping.dtype() == DType::int64};
}

/// `row`, which a remapping gave for `id`. Remappings are checked as they are read, since a scan
/// would touch all of a mapped file.
inline int64_t checked_row(const Check& check, const TableLabel& label, int64_t rows, int64_t id,
                           int64_t row) {
  check.that(row == no_row || below(row, rows), pattern_of(IndexFault::remapping), label, id, row,
             rows);
  return row;
}

/// For rows that lie in several arrays: a table that is all of memory, so that an id is an address.
inline Rows rows_by_address(int64_t width) { return {nullptr, INT64_MAX, width, 1, DType::uint8}; }

/// Pools rows of any type and width. `table.width` counts values.
void pool_rows(Isa isa, Rows table, const RowType& type, Bags bags, const Rows& out);

}  // namespace opsmith::ops::serving
