#include "ops/embedding/dynamic/row_storage.h"

#include <cstring>

#include "base/hash.h"
#include "base/prefetch.h"

namespace opsmith::ops::embedding {
namespace {

// By name and not by position, so that adding a table to a model leaves the others' values alone.
PhiloxKey key_of_table(uint64_t seed, std::string_view name) {
  uint64_t hash = name.size();
  for (const char letter : name) hash = mix64(hash + static_cast<uint8_t>(letter));
  return table_key(seed, static_cast<int64_t>(hash), 0);
}

}  // namespace

RowStorage::RowStorage(const DynamicTableOptions& table, const DynamicEmbeddingOptions& options)
    : init_range_(static_cast<float>(options.init_range)),
      key_(key_of_table(options.seed, table.name)) {
  const auto state = [&](const StateArray& array) -> Array {
    if (array.shape == StateShape::none) return {};
    if (array.shape == StateShape::per_row) return {1, true};
    return {table.width, false, options.state_dtype};
  };
  const OptimizerTraits& traits = traits_of(options.optimizer);
  arrays_ = {Array{table.width, false, options.dtype}, state(traits.squares),
             state(traits.momentum), options.row_steps ? Array{1, true, DType::int64} : Array{}};
  reserve(1);
}

void RowStorage::reserve(int64_t rows) {
  for (Array& array : arrays_) array.memory.reserve(rows * array.row_bytes());
}

EmbeddingTable RowStorage::view(int64_t rows) const {
  EmbeddingTable table;
  for (size_t a = 0; a < arrays_.size(); ++a) {
    const Array& array = arrays_[a];
    if (array.width == 0) continue;
    table.*table_arrays[a] = {array.memory.data(), array.dtype,
                              array.per_row ? Dims{rows} : Dims{rows, array.width}};
  }
  return table;
}

int64_t RowStorage::row_bytes() const {
  int64_t bytes = 0;
  for (const Array& array : arrays_) bytes += array.row_bytes();
  return bytes;
}

void RowStorage::start_afresh(Isa isa, std::span<const int32_t> rows, const int64_t* ids) const {
  const EmbeddingTable table = view(0);
  Scratch scratch(RowScratches::bytes({&table, 1}, 1));
  embedding_kernels(isa).fill_uniform(
      rows_of(table.weights), {0, std::ssize(rows), rows.data(), ids}, -init_range_,
      2 * init_range_, key_, RowScratches({&table, 1}, 1, scratch)[0]);
  for (const Array& state : std::span(arrays_).subspan(1)) {
    const int64_t bytes = state.row_bytes(), lead = prefetch_distance(bytes);
    for (int64_t i = 0; i < std::ssize(rows) && bytes > 0; ++i) {
      if (i + lead < std::ssize(rows))
        prefetch(state.memory.data() + rows[i + lead] * bytes, bytes);
      std::memset(state.memory.data() + rows[i] * bytes, 0, bytes);
    }
  }
}

}  // namespace opsmith::ops::embedding
