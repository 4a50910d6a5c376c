#include "ops/serving/tables.h"

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "kernels/serving/kernels.h"
#include "kernels/serving/row_format.h"
#include "ops/serving/hashed_ids.h"
#include "ops/serving/rows.h"

namespace opsmith::ops::serving {

namespace {

constexpr int64_t bags_together = 64;

bool fills_bytes(const RowType& type, int64_t width) {
  return width * bits_per_value(type.format) % 8 == 0;
}

}  // namespace

RangeLock& rows_lock() {
  static RangeLock lock;
  // A forked child must not inherit a half-written row, or a lock held by a thread that it lacks.
  // So the thread that forks reads all of memory meanwhile.
  alignas(RangeLock::Reading) thread_local std::byte held[sizeof(RangeLock::Reading)];
  static constexpr auto reading = [] { return reinterpret_cast<RangeLock::Reading*>(held); };
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { std::construct_at(reading(), lock, AddressRange{}); },
                     [] { std::destroy_at(reading()); }, [] { std::construct_at(&lock); });
  return lock;
}

void check_tables(const Check& check, Tables tables) {
  check.that(!tables.empty(), "there must be at least one table");
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    const QuantizedTable& table = tables[t];
    const TableLabel label{tables, t};
    check_row_type(check, table.type);
    check.that(table.width > 0 && table.width <= INT32_MAX,
               "the width of {} must be from 1 to 2^31 - 1, got {}", label, table.width);
    const View& rows = table.rows;
    check.that(rows.rank() == 2 && rows.dtype() == DType::uint8 && rows.size(1) >= row_bytes(table),
               "{} holds {} values a row as {}, so it must be uint8 [rows, at least {}], got {} {}",
               label, table.width, name_of(table.type.format), row_bytes(table), rows.dtype(),
               rows.shape());
    check.that(rows.contiguous(1) && (rows.size(0) <= 1 || rows.stride(0) >= rows.size(1)),
               "{} must have contiguous rows that do not overlap, got strides {}", label,
               rows.strides());
    const ConstView& remapping = table.remapping;
    const bool is_known = has_raw_ids(table)
                              ? remapping.dtype() == DType::int64 &&
                                    is_shape_of_hashed_ids(remapping.size(0), remapping.size(1))
                              : remapping.rank() == 1 && is_index(remapping.dtype());
    check.that(!remapping.present() || (is_known && remapping.contiguous()),
               "the remapping of {} must be a contiguous vector of int32 or int64, or hashed ids, "
               "got {} {}",
               label, remapping.dtype(), remapping.shape());
  }
}

embedding::Shapes checked_shapes(const Check& check, Tables tables) {
  check_tables(check, tables);
  embedding::Shapes shapes;
  shapes.reserve(tables.size());
  for (const QuantizedTable& table : tables)
    shapes.push_back({id_count(table), table.width, table.name});
  return shapes;
}

bool check_cache(const Check& check, Tables tables, const CachedRows& cache, int64_t count) {
  if (cache.rows.elements() == 0 || cache.locations.elements() == 0 ||
      std::ranges::none_of(tables, &QuantizedTable::cached)) {
    return false;
  }
  check.rank("lxu_cache_weights", cache.rows, 2);
  check.dtype("lxu_cache_weights", cache.rows, DType::uint8);
  check.contiguous_rows("lxu_cache_weights", cache.rows);
  check.shape("lxu_cache_locations", cache.locations, {count});
  check.dtype("lxu_cache_locations", cache.locations, DType::int32);
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    check.that(!tables[t].cached || tables[t].rows.size(1) <= cache.rows.size(1),
               "rows of {} take {} bytes, but lxu_cache_weights has shape {}",
               TableLabel{tables, t}, tables[t].rows.size(1), cache.rows.shape());
  }
  for (int64_t i = 0; i < count; ++i) {
    const int64_t location = cache.locations.as<int32_t>()[i * cache.locations.stride(0)];
    check.that(location == no_row || below(location, cache.rows.size(0)),
               "lxu_cache_locations[{}] is {}, but the cache has {} rows", i, location,
               cache.rows.size(0));
  }
  return true;
}

void remap_ids(const Check& check, const TableLabel& label, const QuantizedTable& table,
               IndexArray ids, int64_t begin, int64_t end, int64_t* rows) {
  if (has_raw_ids(table)) {
    find_hashed_ids(rows_of(table.remapping), ids, begin, end, rows);
    for (int64_t i = begin; i < end; ++i)
      checked_row(check, label, table.rows.size(0), ids[i], rows[i]);
    return;
  }
  constexpr int64_t distance = 24;
  const IndexArray remapping = remapping_of(table);
  const int64_t count = id_count(table);
  for (int64_t i = begin; i < end; ++i) {
    __builtin_prefetch(remapping.address(row_of(ids[std::min(i + distance, end - 1)], count)));
    const int64_t id = row_of(ids[i], count);
    rows[i] =
        id == no_row ? no_row : checked_row(check, label, table.rows.size(0), id, remapping[id]);
  }
}

int64_t pooling_bytes(Tables tables) {
  int64_t widest = 0;
  for (const QuantizedTable& table : tables) {
    if (!fills_bytes(table.type, table.width)) widest = std::max(widest, round_up(table.width, 16));
  }
  return 4 * bags_together * widest;
}

void pool_rows(Isa isa, Rows table, const RowType& type, Bags bags, const Rows& out,
               std::byte* scratch) {
  const int bits = bits_per_value(type.format);
  if (bits > 8) {
    table.dtype = bits == 16 ? DType::float16 : DType::float32;
    return embedding_kernels(isa).pool(table, bags, out);
  }
  const auto pool = serving_kernels(isa).pool;
  if (fills_bytes(type, table.width)) return pool(table, type, bags, out);

  // The kernel needs whole bytes, so it also sums the spare codes, which are then left behind.
  table.width = round_up(table.width, 8 / bits);
  const int64_t size = size_of(out.dtype);
  const int64_t first = bags.first;
  const int64_t last = bags.last;
  const Rows padded{scratch, bags_together, table.width, table.width * size, out.dtype};
  for (; bags.first < last; bags.first = bags.last) {
    bags.last = std::min(bags.first + bags_together, last);
    pool(table, type, bags, padded);
    for (int64_t bag = bags.first; bag < bags.last; ++bag) {
      std::memcpy(out.at(bag - first), padded.at(bag - bags.first), out.width * size);
    }
  }
}

}  // namespace opsmith::ops::serving
