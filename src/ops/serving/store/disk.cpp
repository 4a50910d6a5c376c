#include <cstring>

#include "base/unaligned.h"
#include "ops/embedding/batch.h"
#include "ops/serving/store/row_source.h"
#include "opsmith/store.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

/// Positions [begin, end) of a list of ids, which belong to one table.
struct Run {
  int64_t table;
  int64_t begin;
  int64_t end;
};

}  // namespace

struct DiskEmbeddings::State {
  State(const ops::serving::SharedFile& file, ops::serving::RowSource::Updates updates,
        int64_t budget)
      : contents(file->contents()),
        tables(contents.views(nullptr)),
        cache_bytes(budget),
        source(file, std::move(updates), budget) {}

  /// The key of the row of each id in `runs`, which is within its table or -1. The others are -1.
  std::vector<int64_t> keys_of(const Check& check, const Context& context, std::vector<int64_t> ids,
                               std::span<const Run> runs) {
    find_raw_ids(check, context, ids, runs);
    const auto for_each_id = [&](bool only_pruned, const auto& body) {
      for (const Run& run : runs) {
        if (only_pruned && tables[run.table].remapping.rank() != 1) continue;
        for (int64_t i = run.begin; i < run.end; ++i) {
          if (ids[i] != no_row) body(run.table, i);
        }
      }
    };
    std::vector<int64_t> entries;
    for_each_id(true,
                [&](int64_t t, int64_t i) { entries.push_back(source.remapping_key(t, ids[i])); });
    if (!entries.empty()) {
      const Buffer copies = source.fetch(context, entries);
      const int64_t* next = entries.data();
      for_each_id(true, [&](int64_t t, int64_t i) {
        const auto* entry = reinterpret_cast<const void*>(*next++);
        const int64_t row = tables[t].remapping.dtype() == DType::int64
                                ? read_unaligned<int64_t>(entry)
                                : read_unaligned<int32_t>(entry);
        ids[i] = ops::serving::checked_row(check, {tables, t}, tables[t].rows.size(0), ids[i], row);
      });
    }
    for_each_id(false, [&](int64_t t, int64_t i) { ids[i] = source.weight_key(t, ids[i]); });
    return ids;
  }

  /// Replaces the ids of the tables that have raw ones with their rows.
  void find_raw_ids(const Check& check, const Context& context, std::span<int64_t> ids,
                    std::span<const Run> runs) {
    std::vector<ops::serving::RowSource::Sought> sought;
    for (const auto& [table, begin, end] : runs) {
      if (!ops::serving::has_raw_ids(tables[table])) continue;
      for (int64_t i = begin; i < end; ++i) sought.push_back({table, ids[i], &ids[i]});
    }
    source.find_raw_ids(check, context, tables, std::move(sought));
  }

  void check_table(const Check& check, int64_t table) const {
    check.that(below(table, std::ssize(tables)), "table is {}, but there are {} tables", table,
               tables.size());
  }

  ops::serving::Contents contents;
  std::vector<QuantizedTable> tables;
  int64_t cache_bytes;
  ops::serving::RowSource source;
};

DiskEmbeddings::DiskEmbeddings(const std::string& path, int64_t cache_bytes) {
  Check("DiskEmbeddings")
      .that(cache_bytes >= 0, "cache_bytes must not be negative, got {}", cache_bytes);
  state_ = std::make_unique<State>(std::make_shared<ops::serving::StoredFile>(Path(path)),
                                   ops::serving::RowSource::Updates{}, cache_bytes);
}

DiskEmbeddings::DiskEmbeddings(std::unique_ptr<State> state) : state_(std::move(state)) {}
DiskEmbeddings::DiskEmbeddings(DiskEmbeddings&&) noexcept = default;
DiskEmbeddings& DiskEmbeddings::operator=(DiskEmbeddings&&) noexcept = default;
DiskEmbeddings::~DiskEmbeddings() = default;

std::span<const QuantizedTable> DiskEmbeddings::tables() const { return state_->tables; }
EmbeddingOptions DiskEmbeddings::options() const { return state_->contents.options(); }
DiskStatistics DiskEmbeddings::statistics() const { return state_->source.statistics(); }
void DiskEmbeddings::save(const std::string& path) { state_->source.save(Path(path)); }
std::string DiskEmbeddings::path() const { return state_->source.file()->file().path().absolute(); }
uint64_t DiskEmbeddings::digest() const { return state_->source.file()->digest(); }

std::array<int64_t, 5> DiskEmbeddings::stamp() const {
  const auto [size, modified, changed, device, inode] = state_->source.file()->file().stamp();
  return {size, modified, changed, device, inode};
}

BoundsReport DiskEmbeddings::forward(const Context& context, const EmbeddingBatch& batch, View out,
                                     BoundsCheck bounds_check) const {
  const Check check("disk_embedding_forward");
  EmbeddingOptions lookup = options();
  lookup.bounds_check = bounds_check;
  const ops::embedding::CheckedBatch checked(check, context,
                                             ops::serving::checked_shapes(check, tables()), batch,
                                             lookup, ops::embedding::Pruning::allowed);
  check.that(checked.id_count() < INT32_MAX, "a batch must have fewer than 2^31 - 1 ids, got {}",
             checked.id_count());
  checked.prepare_output(check, out);

  std::vector<int64_t> ids(checked.id_count(), no_row);
  std::vector<Run> runs;
  for (const ops::embedding::Segment& segment : checked.layout().segments) {
    const Bags bags = checked.bags(checked.whole(segment));
    const Run& run =
        runs.emplace_back(Run{segment.table, bags.start(bags.first), bags.start(bags.last)});
    const int64_t count = ops::serving::id_count(tables()[run.table]);
    for (int64_t i = run.begin; i < run.end; ++i)
      ids[i] = count == ops::embedding::any_id ? bags.ids[i] : row_of(bags.ids[i], count);
  }
  std::vector<int64_t> addresses = state_->keys_of(check, context, std::move(ids), runs);
  const Buffer copies = state_->source.fetch(context, addresses);

  const ops::embedding::BatchDivision division = checked.divide(context);
  const int64_t bytes_each = ops::serving::pooling_bytes(tables());
  Scratch scratch(division.workers * bytes_each);
  std::byte* memory = scratch.take<std::byte>(division.workers * bytes_each);
  checked.for_each_piece(context, division, [&](const ops::embedding::Piece& piece, int worker) {
    const QuantizedTable& table = tables()[piece.segment->table];
    Bags bags = checked.bags(piece);
    bags.ids = {addresses.data()};
    ops::serving::pool_rows(context.isa(), ops::serving::rows_by_address(table.width), table.type,
                            bags, checked.output_rows(piece, out), memory + worker * bytes_each);
  });
  return checked.report();
}

int64_t DiskEmbeddings::update(const Context& context, int64_t table, ConstView ids,
                               ConstView values) {
  const Check check("disk_embedding_update");
  state_->check_table(check, table);
  const ops::serving::NewRows rows(check, context, tables()[table], ids, values);
  std::vector<int64_t> given(rows.count());
  for (int64_t i = 0; i < rows.count(); ++i) given[i] = rows.id(i);
  const Run all{table, 0, rows.count()};
  return state_->source.update(table, state_->keys_of(check, context, std::move(given), {&all, 1}),
                               rows);
}

DiskEmbeddings::Updates DiskEmbeddings::unsaved_updates(int64_t table) const {
  state_->check_table(Check("unsaved_updates"), table);
  return std::move(unsaved_updates()[table]);
}

std::vector<DiskEmbeddings::Updates> DiskEmbeddings::unsaved_updates() const {
  const auto updates = state_->source.snapshot().second;
  std::vector<Updates> by_table(tables().size());
  for (const auto& [key, update] : updates.entries) {
    const int64_t table = state_->source.row_of_key(key).first;
    const auto* row = reinterpret_cast<const uint8_t*>(&updates.bytes[update.offset]);
    auto& [ids, rows] = by_table[table];
    ids.push_back(update.id);
    rows.insert(rows.end(), row, row + ops::serving::row_bytes(tables()[table]));
  }
  return by_table;
}

DiskEmbeddings DiskEmbeddings::copy() const {
  auto [file, updates] = state_->source.snapshot();
  return DiskEmbeddings(std::make_unique<State>(file, std::move(updates), state_->cache_bytes));
}

MappedEmbeddings DiskEmbeddings::map() const {
  const auto [file, updates] = state_->source.snapshot();
  MappedEmbeddings mapped(file);
  for (const auto& [key, update] : updates.entries) {
    const auto [number, row] = state_->source.row_of_key(key);
    const QuantizedTable& table = mapped.tables()[number];
    std::memcpy(rows_of(table.rows).at(row), &updates.bytes[update.offset],
                ops::serving::row_bytes(table));
  }
  return mapped;
}

}  // namespace opsmith
