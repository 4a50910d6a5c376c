#include <cstring>
#include <numeric>

#include "ops/serving/tables.h"
#include "ops/store/format.h"
#include "opsmith/store.h"

namespace opsmith {

void save_embeddings(const std::string& path, std::span<const QuantizedTable> tables,
                     const EmbeddingOptions& options) {
  serving::check_tables(Check("save_embeddings"), tables);
  store::Contents contents{
      {}, {options.feature_tables.begin(), options.feature_tables.end()}, options.pooling};
  if (contents.feature_tables.empty()) {
    contents.feature_tables.resize(tables.size());
    std::iota(contents.feature_tables.begin(), contents.feature_tables.end(), 0);
  }
  for (const QuantizedTable& table : tables) {
    const ConstView& ids = table.remapping;
    contents.tables.push_back({std::string(table.name),
                               table.width,
                               table.type,
                               {0, table.rows.size(0), table.rows.size(1)},
                               {0, ids.elements(), ids.present() ? size_of(ids.dtype()) : 0}});
  }
  store::write_contents(path, contents, [&](const store::Chunk& chunk, std::byte* to) {
    const QuantizedTable& table = tables[chunk.table];
    const Rows rows = rows_of(chunk.remapping ? table.remapping : ConstView(table.rows));
    const int64_t bytes = rows.width * size_of(rows.dtype);
    const std::shared_lock lock(serving::rows_lock());
    for (int64_t r = 0; r < chunk.count; ++r)
      std::memcpy(to + r * bytes, rows.at(chunk.first + r), bytes);
  });
}

struct MappedEmbeddings::State {
  explicit State(const File& file)
      : contents(store::read_contents(file)),
        mapping(file.map()),
        tables(contents.views(mapping.get())) {}

  store::Contents contents;
  Mapping mapping;
  std::vector<QuantizedTable> tables;
};

MappedEmbeddings::MappedEmbeddings(const std::string& path)
    : state_(std::make_shared<State>(File(path))) {}

std::span<const QuantizedTable> MappedEmbeddings::tables() const { return state_->tables; }

EmbeddingOptions MappedEmbeddings::options() const { return state_->contents.options(); }

}  // namespace opsmith
