#pragma once

// Checking quantized tables, and reading their rows.

#include <span>

#include "base/check.h"
#include "base/index_fault.h"
#include "ops/embedding/tables.h"
#include "opsmith/serving.h"
#include "runtime/range_lock.h"

namespace opsmith::ops::serving {

using embedding::TableLabel;
using Tables = std::span<const QuantizedTable>;

/// Orders updates of tables in memory with the tasks that read them. It goes by address, so a table
/// can be plain bytes, which anybody may own, copy or map, and its update holds up no other table.
RangeLock& rows_lock();

inline AddressRange addresses_of(const std::byte* first, int64_t bytes) {
  return {reinterpret_cast<uintptr_t>(first),
          reinterpret_cast<uintptr_t>(first) + static_cast<uintptr_t>(bytes)};
}
inline AddressRange addresses_of(const QuantizedTable& table) {
  const Rows rows = rows_of(table.rows);
  return addresses_of(rows.data, rows.count == 0 ? 0 : (rows.count - 1) * rows.stride + rows.width);
}

void check_tables(const Check& check, Tables tables);
/// Checks the tables. A shape's row count is the number of ids, pruned ones included.
embedding::Shapes checked_shapes(const Check& check, Tables tables);
/// Checks a cache against `count` ids. Returns whether any table uses it.
bool check_cache(const Check& check, Tables tables, const CachedRows& cache, int64_t count);

inline bool has_raw_ids(const QuantizedTable& table) { return table.remapping.rank() == 2; }
inline int64_t id_count(const QuantizedTable& table) {
  if (has_raw_ids(table)) return embedding::any_id;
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

/// Sets `rows[i]` for the ids [begin, end) of a table that has a remapping. It repairs bad ids.
void remap_ids(const Check& check, const TableLabel& label, const QuantizedTable& table,
               IndexArray ids, int64_t begin, int64_t end, int64_t* rows);

/// For rows that lie in several arrays: a table that is all of memory, so that an id is an address.
inline Rows rows_by_address(int64_t width) { return {nullptr, INT64_MAX, width, 1, DType::uint8}; }

/// A row's id in `rows_by_address`. A 32-bit address past 2 GiB must not become a negative id.
inline int64_t address_as_id(const void* row) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(row));
}

/// The scratch memory that `pool_rows` needs for any of these tables.
int64_t pooling_bytes(Tables tables);
/// Pools rows of any type and width. `table.width` counts values.
void pool_rows(Isa isa, Rows table, const RowType& type, Bags bags, const Rows& out,
               std::byte* scratch);

}  // namespace opsmith::ops::serving
