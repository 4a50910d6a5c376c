#pragma once

// The safetensors file that holds quantized tables.

#include <cstdint>
#include <string>
#include <vector>

#include "base/file.h"
#include "opsmith/serving.h"

namespace opsmith::store {

/// An array in the file, as rows. A remapping has rows of one integer.
struct Extent {
  int64_t offset = 0;
  int64_t rows = 0;
  int64_t row_bytes = 0;  ///< Zero if there is no such array.

  int64_t bytes() const { return rows * row_bytes; }
};

struct StoredTable {
  std::string name;
  int64_t width;
  RowType type;
  Extent weight;
  Extent remapping;
};

struct Contents {
  std::vector<StoredTable> tables;
  std::vector<int64_t> feature_tables;
  Pooling pooling;

  EmbeddingOptions options() const { return {pooling, feature_tables}; }
  /// The tables in a mapping of the file, or without data if there is none.
  std::vector<QuantizedTable> views(std::byte* mapping) const;
};

/// Reads and validates the header.
Contents read_contents(const File& file);

/// Rows [first, first + count) of a table's weight or remapping.
struct Chunk {
  int64_t table;
  bool remapping;
  int64_t first;
  int64_t count;
};

/// Saves `contents`, and sets its offsets. `fill(chunk, to)` supplies the data.
File write_contents(const std::string& path, Contents& contents,
                    FunctionRef<void(const Chunk&, std::byte*)> fill);

}  // namespace opsmith::store
