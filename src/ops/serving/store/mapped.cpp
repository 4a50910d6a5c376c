#include <cstring>
#include <numeric>
#include <utility>

#include "ops/serving/store/mappings.h"
#include "ops/serving/store/origin_record.h"
#include "ops/serving/tables.h"
#include "opsmith/store.h"

namespace opsmith {
namespace {

class TablesInMemory final : public ops::serving::SaveSource {
 public:
  TablesInMemory(ops::serving::Tables tables, std::span<const std::span<int64_t>> records)
      : tables_(tables), records_(records) {}

  std::vector<ops::serving::Origin> origins(const Path& path) const override {
    std::vector<ops::serving::Origin> origins = ops::serving::origins_of(tables_);
    for (size_t t = 0; t < records_.size(); ++t) {
      // A table that still maps its file has the better origin already.
      if (ops::serving::saves_over(path, records_[t]) &&
          ops::serving::origins_of(tables_.subspan(t, 1)).empty())
        origins.push_back(ops::serving::origin_in(records_[t], path));
    }
    return origins;
  }

  void fill(const ops::serving::Chunk& chunk, std::byte* to) const override {
    const QuantizedTable& table = tables_[chunk.table];
    ops::serving::check_mappings({&table, 1});
    const Rows rows = rows_of(chunk.remapping ? table.remapping : ConstView(table.rows));
    const int64_t bytes = rows.width * size_of(rows.dtype);
    const RangeLock::Reading reading(ops::serving::rows_lock(), ops::serving::addresses_of(table));
    for (int64_t r = 0; r < chunk.count; ++r)
      std::memcpy(to + r * bytes, rows.at(chunk.first + r), bytes);
  }

  void saved(const ops::serving::SharedFile& file) override {
    ops::serving::replace_origins(tables_, file);
    for (const std::span<int64_t> record : records_) {
      if (ops::serving::saves_over(file->file().path(), record)) ops::serving::renew(record, *file);
    }
  }

 private:
  ops::serving::Tables tables_;
  std::span<const std::span<int64_t>> records_;
};

}  // namespace

void save_embeddings(const std::string& path, std::span<const QuantizedTable> tables,
                     const EmbeddingOptions& options, std::span<const std::span<int64_t>> origins) {
  const Check check("save_embeddings");
  ops::serving::check_tables(check, tables);
  check.that(origins.empty() || origins.size() == tables.size(),
             "there are {} origins for {} tables", origins.size(), tables.size());
  ops::serving::Contents contents{
      {}, {options.feature_tables.begin(), options.feature_tables.end()}, options.pooling};
  if (contents.feature_tables.empty()) {
    contents.feature_tables.resize(tables.size());
    std::iota(contents.feature_tables.begin(), contents.feature_tables.end(), 0);
  }
  for (const QuantizedTable& table : tables) {
    const Rows ids = rows_of(table.remapping);
    contents.tables.push_back({std::string(table.name),
                               table.width,
                               table.type,
                               table.automatic_range,
                               {0, table.rows.size(0), table.rows.size(1)},
                               {0, ids.count, ids.width * size_of(ids.dtype)}});
  }
  TablesInMemory source(tables, origins);
  ops::serving::save(Path(path), std::move(contents), source);
}

std::vector<int64_t> origin_record(const QuantizedTable& table, bool hashed) {
  const std::vector<ops::serving::Origin> origins = ops::serving::origins_of({&table, 1});
  return origins.empty() ? std::vector<int64_t>{}
                         : ops::serving::record_of(*origins[0].file, hashed);
}

void check_mapped_files(std::span<const QuantizedTable> tables) {
  ops::serving::check_mappings(tables);
}

struct MappedEmbeddings::State {
  explicit State(ops::serving::SharedFile stored)
      : file(std::move(stored)),
        mapping(ops::serving::map_file(file)),
        tables(file->contents().views(mapping.get())) {}

  ops::serving::SharedFile file;
  Mapping mapping;
  std::vector<QuantizedTable> tables;
};

MappedEmbeddings::MappedEmbeddings(const std::string& path)
    : MappedEmbeddings(std::make_shared<ops::serving::StoredFile>(Path(path))) {}

MappedEmbeddings::MappedEmbeddings(ops::serving::SharedFile file)
    : state_(std::make_shared<State>(std::move(file))) {}

std::span<const QuantizedTable> MappedEmbeddings::tables() const { return state_->tables; }

EmbeddingOptions MappedEmbeddings::options() const { return state_->file->contents().options(); }

}  // namespace opsmith
