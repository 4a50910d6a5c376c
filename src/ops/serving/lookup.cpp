#include <algorithm>
#include <cstring>

#include "ops/embedding/planned_lookup.h"
#include "ops/serving/tables.h"
#include "opsmith/store.h"
#include "runtime/scratch.h"

namespace opsmith {
namespace ops::serving {
namespace {

using embedding::CheckedBatch;
using embedding::Piece;

void locate_rows(const Rows& table, const CachedRows& cache, IndexArray ids, int64_t begin,
                 int64_t end, int64_t* addresses) {
  const Rows copies = rows_of(cache.rows);
  for (int64_t i = begin; i < end; ++i) {
    const int64_t row = row_of(ids[i], table.count);
    const int64_t location = cache.locations.as<int32_t>()[i * cache.locations.stride(0)];
    const std::byte* address = location == no_row ? table.at(row) : copies.at(location);
    addresses[i] = row == no_row ? no_row : address_as_id(address);
  }
}

using UseRows = FunctionRef<void(const Rows&, const Bags&)>;

/// Calls `use` while no row of the table can change, with ids that index its rows directly. Those
/// go to `resolved`, which has room for the batch's, if the table is pruned or has a `cache`.
void with_rows(const Check& check, Tables tables, int64_t number, Bags bags,
               const CachedRows* cache, int64_t* resolved, UseRows use) {
  const QuantizedTable& table = tables[number];
  Rows rows = rows_of(table.rows);
  rows.width = table.width;
  const int64_t begin = bags.start(bags.first);
  const int64_t end = bags.start(bags.last);
  if (table.remapping.present()) {
    remap_ids(check, {tables, number}, table, bags.ids, begin, end, resolved);
    bags.ids = {resolved};
  }
  const bool cached = cache != nullptr && table.cached;
  if (cached) {
    locate_rows(rows, *cache, bags.ids, begin, end, resolved);
    bags.ids = {resolved};
    rows = rows_by_address(table.width);
  }
  const RangeLock::Reading reading(rows_lock(), cached ? AddressRange{} : addresses_of(table));
  use(rows, bags);
}

bool any_pruned(Tables tables) {
  return std::ranges::any_of(tables, [](const auto& table) { return table.remapping.present(); });
}

using UsePiece = FunctionRef<void(const Piece&, const Rows&, const Bags&, std::byte*)>;

/// Whether the batch is a small request: many features, with a few ids each, that one thread serves
/// sooner than it could wake another.
bool is_small(const CheckedBatch& batch) {
  constexpr int64_t least_features = 4, most_ids = 512, most_bags = 512;
  const auto& segments = batch.layout().segments;
  return std::ssize(segments) >= least_features && batch.id_count() <= most_ids &&
         segments.back().first_bag + segments.back().bags <= most_bags;
}

// The kernel prefetches only within a feature, so it would wait for memory once for each. This asks
// for all the rows at once, and takes the lock once.
void for_small_batch(Tables tables, const CheckedBatch& batch, UsePiece use) {
  AddressRange read{UINTPTR_MAX, 0};
  for (const embedding::Segment& segment : batch.layout().segments) {
    const QuantizedTable& table = tables[segment.table];
    const Rows rows = rows_of(table.rows);
    const Bags bags = batch.bags(batch.whole(segment));
    const int64_t bytes = row_bytes(table), end = bags.start(bags.last);
    for (int64_t i = bags.start(bags.first); i < end; ++i)
      prefetch<CacheLevel::first>(rows.at(bags.ids[i]), bytes);
    const AddressRange range = addresses_of(table);
    read = {std::min(read.begin, range.begin), std::max(read.end, range.end)};
  }
  Scratch scratch(pooling_bytes(tables));
  std::byte* memory = scratch.take<std::byte>(0);
  const RangeLock::Reading reading(rows_lock(), read);
  for (const embedding::Segment& segment : batch.layout().segments) {
    const Piece piece = batch.whole(segment);
    Rows rows = rows_of(tables[segment.table].rows);
    rows.width = tables[segment.table].width;
    if (piece.first < piece.last) use(piece, rows, batch.bags(piece), memory);
  }
}

/// Calls `use(piece, rows, bags, scratch for pool_rows)` on the threads.
void for_each_piece(const Check& check, const Context& context, Tables tables,
                    const CheckedBatch& batch, const CachedRows& cache, UsePiece use) {
  check_mapped_files(tables);
  const bool caching = check_cache(check, tables, cache, batch.id_count());
  const int64_t count = caching || any_pruned(tables) ? batch.id_count() : 0;
  if (count == 0 && is_small(batch)) return for_small_batch(tables, batch, use);
  const embedding::BatchDivision division = batch.divide(context);
  const int64_t bytes_each = pooling_bytes(tables);
  Scratch scratch(division.workers * bytes_each + count * static_cast<int64_t>(sizeof(int64_t)));
  std::byte* memory = scratch.take<std::byte>(division.workers * bytes_each);
  auto* resolved = scratch.take<int64_t>(count);
  batch.for_each_piece(context, division, [&](const Piece& piece, int worker) {
    with_rows(check, tables, piece.segment->table, batch.bags(piece), caching ? &cache : nullptr,
              resolved, [&](const Rows& rows, const Bags& bags) {
                use(piece, rows, bags, memory + worker * bytes_each);
              });
  });
}

}  // namespace
}  // namespace ops::serving

Dims quantized_embedding_output_shape(std::span<const QuantizedTable> tables,
                                      const EmbeddingBatch& batch,
                                      const EmbeddingOptions& options) {
  const Check check("quantized_embedding_forward");
  return ops::embedding::Layout(check, ops::serving::checked_shapes(check, tables), batch, options)
      .output_shape;
}

BoundsReport quantized_embedding_forward(const Context& context,
                                         std::span<const QuantizedTable> tables,
                                         const EmbeddingBatch& batch, View out,
                                         const EmbeddingOptions& options, const CachedRows& cache) {
  const Check check("quantized_embedding_forward");
  check.that(!options.global_decay, "quantized tables have no global decay");
  const ops::embedding::CheckedBatch checked(check, context,
                                             ops::serving::checked_shapes(check, tables), batch,
                                             options, ops::embedding::Pruning::allowed);
  checked.prepare_output(check, out);
  ops::serving::for_each_piece(
      check, context, tables, checked, cache,
      [&](const auto& piece, const Rows& rows, const Bags& bags, std::byte* scratch) {
        ops::serving::pool_rows(context.isa(), rows, tables[piece.segment->table].type, bags,
                                checked.output_rows(piece, out), scratch);
      });
  return checked.report();
}

Plan plan_quantized_embedding_forward(const Context& context,
                                      std::span<const QuantizedTable> tables,
                                      const EmbeddingBatch& batch, View out,
                                      const EmbeddingOptions& options) {
  Planner planner(context, "quantized_embedding_forward");
  const Check check = planner.check();
  ops::embedding::Shapes shapes = ops::serving::checked_shapes(check, tables);
  // `checked_shapes` cannot check these, because it also serves tables whose rows are on disk.
  for (const QuantizedTable& table : tables) {
    check.has_address("a table", table.rows);
    check.has_address("a remapping", table.remapping);
  }
  auto& kept =
      planner.keep(std::make_shared<std::vector<QuantizedTable>>(tables.begin(), tables.end()));
  const Place resolved =
      planner.reserve(ops::serving::any_pruned(tables) ? 8 * batch.indices.elements() : 0);
  planner.add_phase(1, 1, 0, [&kept](const Task&) { check_mapped_files(kept); });
  const auto look_up = [&kept, check, resolved, isa = context.isa()](
                           const Task& task, const ops::embedding::Piece& piece, const Bags& given,
                           const Rows& result) {
    const int64_t table = piece.segment->table;
    ops::serving::with_rows(check, kept, table, given, nullptr, task.frame.at<int64_t>(resolved),
                            [&](const Rows& rows, const Bags& bags) {
                              ops::serving::pool_rows(isa, rows, kept[table].type, bags, result,
                                                      task.scratch);
                            });
  };
  const ops::embedding::BatchShape& shape = ops::embedding::add_lookup(
      planner,
      {std::move(shapes), batch, out, options, ops::embedding::Pruning::allowed,
       ops::serving::pooling_bytes(tables)},
      look_up);
  for (size_t t = 0; t < kept.size(); ++t) kept[t].name = shape.tables[t].name;
  return planner.plan();
}

void quantized_embedding_gather(const Context& context, std::span<const QuantizedTable> tables,
                                const EmbeddingBatch& batch, View out,
                                const EmbeddingOptions& options, const CachedRows& cache) {
  const Check check("quantized_embedding_gather");
  check.that(options.pooling == Pooling::none, "rows can be copied only without pooling");
  const ops::embedding::CheckedBatch checked(check, context,
                                             ops::serving::checked_shapes(check, tables), batch,
                                             options, ops::embedding::Pruning::allowed);
  const QuantizedTable& model = tables[checked.layout().segments[0].table];
  for (const ops::embedding::Segment& segment : checked.layout().segments) {
    const RowFormat format = tables[segment.table].type.format;
    check.that(format == model.type.format, "the tables must have one type, got {} and {}",
               name_of(model.type.format), name_of(format));
  }
  const int64_t bytes = ops::serving::row_bytes(model);
  check.output("out", out, DType::uint8, {checked.id_count(), bytes});
  const Rows copies = rows_of(out);
  for (int64_t i = 0; i < checked.first_id(); ++i) std::memset(copies.at(i), 0, bytes);
  ops::serving::for_each_piece(
      check, context, tables, checked, cache,
      [&](const auto& piece, const Rows& rows, const Bags& bags, std::byte*) {
        const int64_t distance = prefetch_distance(bytes);
        for (int64_t i = piece.first; i < piece.last; ++i) {
          prefetch(rows.at(bags.ids[std::min(i + distance, piece.last - 1)]), bytes);
          if (const int64_t row = row_of(bags.ids[i], rows.count); row == no_row) {
            std::memset(copies.at(i), 0, bytes);
          } else {
            std::memcpy(copies.at(i), rows.at(row), bytes);
          }
        }
      });
}

}  // namespace opsmith
