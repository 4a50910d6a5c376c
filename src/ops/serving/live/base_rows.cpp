#include "ops/serving/live/base_rows.h"

#include <algorithm>
#include <cstring>

#include "base/loop_nest.h"
#include "ops/serving/rows.h"
#include "ops/serving/tables.h"

namespace opsmith::ops::serving {
namespace {

const Check tables_check("program");

void encode_into(const Check& check, const Context& context, const QuantizedTable& table,
                 const ConstView& values) {
  const Rows to = rows_of(table.rows);
  // A few megabytes at a time stay in the cache between the passes over them.
  const int64_t step = divide_up(1 << 20, table.width);
  for (int64_t first = 0; first < to.count; first += step) {
    const int64_t count = std::min(step, to.count - first);
    try {
      const EncodedRows part(Check("rows"), context, table, count,
                             sliced(values, 0, first, first + count));
      std::memcpy(to.at(first), part.rows().data, count * to.width);
    } catch (const Error& error) {
      check.fail("table '{}', from row {} on: {}", table.name, first, error.what());
    }
  }
}

}  // namespace

void check_table(const Check& check, const Table& table) {
  check_row_type(check, table.type);
  check.that(table.width > 0 && table.width <= INT32_MAX,
             "the width of table '{}' must be from 1 to 2^31 - 1, got {}", table.name, table.width);
  check.that(table.id_count ? *table.id_count >= 0 : table.keyed,
             "table '{}' must have an id_count that is not negative, or be keyed", table.name);
}

void check_ids_of(const Check& check, const Table& table, std::vector<int64_t> ids,
                  std::span<const int64_t> evicted) {
  ids.insert(ids.end(), evicted.begin(), evicted.end());
  if (!std::ranges::is_sorted(ids)) std::ranges::sort(ids);
  if (const auto repeat = std::ranges::adjacent_find(ids); repeat != ids.end())
    check.fail("id {} of table '{}' is given twice", *repeat, table.name);
  if (ids.empty() || !table.id_count) return;
  for (const int64_t id : {ids.front(), ids.back()}) {
    check.that(below(id, *table.id_count), "id {} is outside the {} of table '{}'", id,
               *table.id_count, table.name);
  }
}

QuantizedTable without_rows(const Table& table) {
  return {.rows = {},
          .width = table.width,
          .type = table.type,
          .name = table.name,
          .automatic_range = table.automatic_range};
}

BaseRows::BaseRows(const Check& check, const Context& context, std::span<const Table> tables,
                   std::span<const TableRows> rows) {
  check.that(rows.size() == tables.size(), "the graph has {} tables, and rows are given for {}",
             tables.size(), rows.size());
  names_.reserve(tables.size());
  for (size_t t = 0; t < tables.size(); ++t) {
    const Table& table = tables[t];
    const auto& [values, ids] = rows[t];
    check.rank("a table's values", values, 2);
    check.has_address("a table's values", values);
    const int64_t count = table.keyed ? ids.elements() : table.id_count.value_or(0);
    check.that(values.size(0) == count && ids.present() == table.keyed,
               "table '{}' needs a row for each of {} ids, and a list of them only if it is keyed; "
               "got values of shape {}",
               table.name, count, values.shape());
    QuantizedTable& view = views_.emplace_back(without_rows(table));
    view.name = names_.emplace_back(table.name);
    view.rows = {nullptr, DType::uint8, {count, row_bytes(view)}};
    if (table.keyed) view.remapping = {nullptr, DType::int64, hashed_ids_shape(count)};
  }
  allocate();
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    encode_into(check, context, views_[t], rows[t].values);
    if (!tables[t].keyed) continue;
    const ConstView& hashed = views_[t].remapping;
    hash_ids(context, rows[t].ids, {rows_of(hashed).data, hashed.dtype(), hashed.shape()});
    if (tables[t].id_count) check_ids_of(check, tables[t], ids_of(t));
  }
}

// The tables share one block, so that small ones, and the ends of large ones, get huge pages too.
void BaseRows::allocate() {
  int64_t bytes = 0;
  for (const QuantizedTable& view : views_)
    bytes += round_up(view.rows.bytes(), cache_line) + view.remapping.bytes();
  memory_ = Buffer(bytes);
  std::byte* next = memory_.data();
  for (QuantizedTable& view : views_) {
    view.rows = {next, DType::uint8, view.rows.shape()};
    next += round_up(view.rows.bytes(), cache_line);
    if (has_raw_ids(view)) view.remapping = {next, DType::int64, view.remapping.shape()};
    next += view.remapping.bytes();
  }
}

BaseRows::BaseRows(const SharedFile& file, TablePlace placement, int64_t cache_bytes) {
  if (placement == TablePlace::mapped) mapping_ = file->file().map(file->stamp().size);
  if (placement == TablePlace::disk)
    disk_ = std::make_unique<RowSource>(file, RowSource::Updates{}, cache_bytes);
  views_ = file->contents().views(mapping_.get());
  if (placement != TablePlace::memory) {
    file_ = file;
    return;
  }
  allocate();
  names_.reserve(views_.size());
  for (QuantizedTable& view : views_) {
    const auto& [name, width, type, automatic, rows, hashed] =
        file->contents().tables[names_.size()];
    view.name = names_.emplace_back(name);
    file->file().read(rows.offset, view.rows.data(), rows.bytes());
    file->file().read(hashed.offset, rows_of(view.remapping).data, hashed.bytes());
  }
}

void BaseRows::check_unchanged() const {
  if (file_) file_->check_unchanged();
}

void BaseRows::find(const Context& context, std::span<const IdRun> runs, int64_t* rows) const {
  std::vector<RowSource::Sought> sought;
  for (const auto& [t, ids, begin, end] : runs) {
    if (!has_raw_ids(views_[t])) {
      for (int64_t i = begin; i < end; ++i) rows[i] = ids[i];
    } else if (disk_) {
      for (int64_t i = begin; i < end; ++i) sought.push_back({t, ids[i], rows + i});
    } else {
      remap_ids(tables_check, {views_, t}, views_[t], ids, begin, end, rows);
    }
  }
  if (!sought.empty()) disk_->find_raw_ids(tables_check, context, views_, std::move(sought));
}

Buffer BaseRows::locate(const Context& context, std::span<const IdRun> runs,
                        int64_t* addresses) const {
  if (disk_) return fetch(context, runs, addresses);
  for (const IdRun& run : runs) {
    const View& rows = views_[run.table].rows;
    const bool is_hashed = has_raw_ids(views_[run.table]);
    if (is_hashed) find(context, {&run, 1}, addresses);
    const auto start = address_as_id(rows.data());
    (is_hashed ? IndexArray{addresses} : run.ids)
        .visit([&, stride = rows.stride(0), end = run.end](const auto* numbers) {
          for (int64_t i = run.begin; i < end; ++i)
            addresses[i] = numbers[i] == no_row ? no_row : start + numbers[i] * stride;
        });
  }
  return {};
}

Buffer BaseRows::fetch(const Context& context, std::span<const IdRun> runs,
                       int64_t* addresses) const {
  find(context, runs, addresses);
  std::vector<int64_t> keys;
  for (const auto& [t, ids, begin, end] : runs) {
    for (int64_t i = begin; i < end; ++i)
      keys.push_back(addresses[i] == no_row ? no_row : disk_->weight_key(t, addresses[i]));
  }
  tables_check.that(keys.size() < INT32_MAX, "a batch must have fewer than 2^31 - 1 ids, got {}",
                    keys.size());
  Buffer copies = disk_->fetch(context, keys);
  const int64_t* next = keys.data();
  for (const IdRun& run : runs) {
    std::copy_n(next, run.end - run.begin, addresses + run.begin);
    next += run.end - run.begin;
  }
  return copies;
}

std::vector<int64_t> BaseRows::ids_of(int64_t table) const {
  const QuantizedTable& view = views_[table];
  const Rows all = rows_of(view.remapping);
  std::vector<int64_t> ids(view.rows.size(0));
  std::vector<IdBucket> buckets(std::min<int64_t>(all.count, 1 << 14));
  for (int64_t first = 0; first < all.count; first += std::ssize(buckets)) {
    buckets.resize(std::min(std::ssize(buckets) + int64_t{0}, all.count - first));
    const int64_t bytes = std::ssize(buckets) * all.stride;
    if (file_) {
      file_->file().read(file_->contents().tables[table].remapping.offset + first * all.stride,
                         buckets.data(), bytes);
    } else {
      std::memcpy(buckets.data(), all.at(first), bytes);
    }
    for (const IdBucket& bucket : buckets) {
      for (int64_t slot = 0; slot < IdBucket::slots && bucket.rows[slot] != no_row; ++slot) {
        ids[checked_row(tables_check, {views_, table}, std::ssize(ids), bucket.ids[slot],
                        bucket.rows[slot])] = bucket.ids[slot];
      }
    }
  }
  return ids;
}

}  // namespace opsmith::ops::serving
