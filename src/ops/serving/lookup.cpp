#include <algorithm>
#include <cstring>

#include "ops/embedding/batch.h"
#include "ops/serving/tables.h"
#include "opsmith/store.h"
#include "runtime/scratch.h"
#include "runtime/tasks.h"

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

// Calls `use(piece, table, rows, bags)` on the threads, with ids that index `rows` directly.
template <class Use>
void for_each_piece(const Check& check, const Context& context, Tables tables,
                    const CheckedBatch& batch, const CachedRows& cache, const Use& use) {
  check_mapped_files(tables);
  const bool caching = check_cache(check, tables, cache, batch.id_count());
  const bool pruned =
      std::ranges::any_of(tables, [](const auto& t) { return t.remapping.present(); });
  const int64_t count = caching || pruned ? batch.id_count() : 0;
  Scratch scratch(count * static_cast<int64_t>(sizeof(int64_t)));
  auto* resolved = scratch.take<int64_t>(count);

  const int workers = workers_for(context, batch.cost());
  const auto pieces = batch.pieces(workers);
  run_tasks(context, workers, std::ssize(pieces), [&](int64_t task, int) {
    const Piece& piece = pieces[task];
    const QuantizedTable& table = tables[piece.segment->table];
    Rows rows = rows_of(table.rows);
    rows.width = table.width;
    Bags bags = batch.bags(piece);
    const int64_t begin = bags.start(bags.first);
    const int64_t end = bags.start(bags.last);
    if (table.remapping.present()) {
      remap_ids(check, {tables, piece.segment->table}, table, bags.ids, begin, end, resolved);
      bags.ids = {resolved};
    }
    if (caching && table.cached) {
      locate_rows(rows, cache, bags.ids, begin, end, resolved);
      bags.ids = {resolved};
      rows = rows_by_address(table.width);
    }
    const std::shared_lock lock(rows_lock());
    use(piece, table, rows, bags);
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
      [&](const auto& piece, const QuantizedTable& table, const Rows& rows, const Bags& bags) {
        ops::serving::pool_rows(context.isa(), rows, table.type, bags,
                                checked.output_rows(piece, out));
      });
  return checked.report();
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
      [&](const auto& piece, const QuantizedTable&, const Rows& rows, const Bags& bags) {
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
