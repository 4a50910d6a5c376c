#include "ops/serving/update.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/arithmetic.h"
#include "base/overlap.h"
#include "ops/common/checked_indices.h"
#include "ops/serving/fp8_range.h"
#include "ops/serving/rows.h"
#include "opsmith/store.h"

namespace opsmith {
namespace ops::serving {
namespace {

struct RowCopy {
  std::byte* to;
  const std::byte* from;
  int64_t bytes;
};

// If a copy would overwrite what another has yet to read, moves all the sources to the result.
Buffer set_aside_sources(std::span<RowCopy> copies) {
  const auto address = [](const std::byte* data) { return reinterpret_cast<uintptr_t>(data); };
  uintptr_t begin = UINTPTR_MAX;
  uintptr_t end = 0;
  int64_t bytes = 0;
  for (const RowCopy& copy : copies) {
    begin = std::min(begin, address(copy.from));
    end = std::max(end, address(copy.from + copy.bytes));
    bytes += copy.bytes;
  }
  const auto overwrites = [&](const RowCopy& copy) {
    return address(copy.to) < end && address(copy.to + copy.bytes) > begin;
  };
  if (std::ranges::none_of(copies, overwrites)) return {};

  Buffer sources(bytes);
  std::byte* next = sources.data();
  const RangeLock::Reading reading(rows_lock(), {begin, end});
  for (RowCopy& copy : copies) {
    copy.from = static_cast<std::byte*>(std::memcpy(next, copy.from, copy.bytes));
    next += copy.bytes;
  }
  return sources;
}

// On one thread and in order, so the last of equal rows wins. Lookups get a turn between blocks.
void copy_rows(std::span<RowCopy> copies) {
  constexpr int64_t block = 4096;
  constexpr int64_t distance = 16;
  const Buffer sources = set_aside_sources(copies);
  for (int64_t first = 0; first < std::ssize(copies); first += block) {
    const int64_t last = std::min<int64_t>(first + block, std::ssize(copies));
    AddressRange written{UINTPTR_MAX, 0};
    for (const RowCopy& copy : copies.subspan(first, last - first)) {
      const AddressRange row = addresses_of(copy.to, copy.bytes);
      written = {std::min(written.begin, row.begin), std::max(written.end, row.end)};
    }
    const RangeLock::Writing writing(rows_lock(), written);
    for (int64_t i = first; i < last; ++i) {
      const RowCopy& later = copies[std::min(i + distance, last - 1)];
      prefetch(later.to, later.bytes);
      std::memcpy(copies[i].to, copies[i].from, copies[i].bytes);
    }
  }
}

}  // namespace

NewRows::NewRows(const Check& check, const Context& context, const QuantizedTable& table,
                 const ConstView& ids, const ConstView& values) {
  check.index_vector("ids", ids);
  ids_ = Contiguous(context, ids);
  const int64_t count = ids.size(0);
  for (int64_t i = 0; i < count && !has_raw_ids(table); ++i) {
    check.that(id(i) == no_row || below(id(i), id_count(table)), "ids[{}] is {}, outside [0, {})",
               i, id(i), id_count(table));
  }
  encoded_ = EncodedRows(check, context, table, count, values);
}

EncodedRows::EncodedRows(const Check& check, const Context& context, const QuantizedTable& table,
                         int64_t count, const ConstView& values) {
  const Dims shape{count, row_bytes(table)};
  if (values.dtype() == DType::uint8) {
    check.shape("uint8 values", values, shape);
    given_ = Contiguous(context, values);
    rows_ = rows_of(given_);
    return;
  }
  check.shape("values", values, {count, table.width});
  encoded_ = Buffer(shape.product());
  const View encoded(encoded_.data<uint8_t>(), shape);
  quantize_rows(check, context, values, table.type, encoded, {});
  if (table.automatic_range && table.type.format == RowFormat::fp8)
    check_fp8_range(check, context, values, table.type);
  rows_ = rows_of(encoded);
}

}  // namespace ops::serving

int64_t quantized_embedding_update(const Context& context, const QuantizedTable& table,
                                   ConstView ids, ConstView values) {
  const Check check("quantized_embedding_update");
  const ops::serving::Tables tables(&table, 1);
  ops::serving::check_tables(check, tables);
  check_mapped_files(tables);
  const ops::serving::NewRows updates(check, context, table, ids, values);
  const Rows rows = rows_of(table.rows);
  std::vector<ops::serving::RowCopy> copies;
  copies.reserve(updates.count());
  std::vector<int64_t> remapped(table.remapping.present() ? updates.count() : 0);
  if (!remapped.empty())
    ops::serving::remap_ids(check, {tables, 0}, table, updates.ids(), 0, updates.count(),
                            remapped.data());
  for (int64_t i = 0; i < updates.count(); ++i) {
    const int64_t row = remapped.empty() ? updates.id(i) : remapped[i];
    if (row != no_row)
      copies.push_back({rows.at(row), updates.bytes(i), ops::serving::row_bytes(table)});
  }
  ops::serving::copy_rows(copies);
  return std::ssize(copies);
}

void quantized_embedding_assign(const Context& context, const QuantizedTable& table,
                                ConstView rows) {
  const Check check("quantized_embedding_assign");
  ops::serving::check_tables(check, {&table, 1});
  check.shape("rows", rows, table.rows.shape());
  check.dtype("rows", rows, DType::uint8);
  check_mapped_files({&table, 1});
  const Contiguous given(context, rows, 1);
  Rows from = rows_of(given);
  const Rows to = rows_of(table.rows);
  if (to.count == 0 || (from.data == to.data && from.stride == to.stride)) return;

  Buffer aside;
  if (overlap(given, table.rows)) {
    aside = Buffer(rows.bytes());
    const View copy(aside.data<uint8_t>(), rows.shape());
    copy_elements(context, given, copy);
    from = rows_of(copy);
  }
  // Lookups get a turn after each megabyte.
  const int64_t block = divide_up(1 << 20, to.width);
  for (int64_t first = 0; first < to.count; first += block) {
    const RangeLock::Writing writing(ops::serving::rows_lock(), ops::serving::addresses_of(table));
    for (int64_t r = first; r < std::min(first + block, to.count); ++r)
      std::memcpy(to.at(r), from.at(r), to.width);
  }
}

void emb_inplace_update(const Context& context, const PackedUpdates& updates,
                        std::span<const QuantizedTable> tables, const CachedRows& cache) {
  const Check check("emb_inplace_update");
  ops::serving::check_tables(check, tables);
  check.rank("update_weights", updates.bytes, 1);
  check.dtype("update_weights", updates.bytes, DType::uint8);
  const auto numbers =
      checked_indices(check, context, "update_table_indices", updates.tables, std::ssize(tables));
  const int64_t count = numbers.size(0);
  check.index_vector("update_row_indices", updates.rows);
  check.shape("update_row_indices", updates.rows, {count});
  check.index_vector("update_offsets", updates.offsets);
  check.that(updates.offsets.size(0) >= count, "update_offsets has {} entries for {} updates",
             updates.offsets.size(0), count);
  const bool caching = ops::serving::check_cache(check, tables, cache, count);

  const Contiguous bytes(context, updates.bytes), rows(context, updates.rows),
      offsets(context, updates.offsets);
  std::vector<ops::serving::RowCopy> copies;
  copies.reserve(count);
  for (int64_t i = 0; i < count; ++i) {
    const QuantizedTable& table = tables[numbers.indices()[i]];
    const Rows target = rows_of(table.rows);
    const int64_t row = rows.indices()[i];
    const int64_t offset = offsets.indices()[i];
    if (row == no_row) continue;
    check.that(below(row, target.count), "update_row_indices[{}] is {}, outside the {} rows of {}",
               i, row, target.count, ops::serving::TableLabel{tables, numbers.indices()[i]});
    check.that(offset >= 0 && offset <= bytes.size(0) - target.width,
               "update_offsets[{}] is {}, but the row has {} bytes and update_weights {}", i,
               offset, target.width, bytes.size(0));
    const std::byte* from = bytes.as<std::byte>() + offset;
    copies.push_back({target.at(row), from, target.width});
    if (!caching || !table.cached) continue;
    const int64_t location = cache.locations.as<int32_t>()[i * cache.locations.stride(0)];
    if (location != no_row)
      copies.push_back({rows_of(cache.rows).at(location), from, target.width});
  }
  ops::serving::copy_rows(copies);
}

}  // namespace opsmith
