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

void remap_ids(const Check& check, const TableLabel& label, const QuantizedTable& table,
               IndexArray ids, int64_t begin, int64_t end, int64_t* rows) {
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

void locate_rows(const Rows& table, const CachedRows& cache, IndexArray ids, int64_t begin,
                 int64_t end, int64_t* addresses) {
  const Rows copies = rows_of(cache.rows);
  for (int64_t i = begin; i < end; ++i) {
    const int64_t row = row_of(ids[i], table.count);
    const int64_t location = cache.locations.as<int32_t>()[i * cache.locations.stride(0)];
    const std::byte* address = location == no_row ? table.at(row) : copies.at(location);
    addresses[i] = row == no_row ? no_row : reinterpret_cast<intptr_t>(address);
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

/// Calls `use(piece, rows, bags, scratch for pool_rows)` on the threads.
void for_each_piece(const Check& check, const Context& context, Tables tables,
                    const CheckedBatch& batch, const CachedRows& cache,
                    FunctionRef<void(const Piece&, const Rows&, const Bags&, std::byte*)> use) {
  check_mapped_files(tables);
  const bool caching = check_cache(check, tables, cache, batch.id_count());
  const int64_t count = caching || any_pruned(tables) ? batch.id_count() : 0;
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
