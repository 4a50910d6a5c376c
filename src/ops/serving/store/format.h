#pragma once

// The header of the safetensors file that holds quantized tables.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/file.h"
#include "ops/serving/hashed_ids.h"
#include "opsmith/serving.h"

namespace opsmith::ops::serving {

/// An array in the file, as rows. A remapping has rows of one integer, or of one bucket of
/// hashed ids.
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
  bool automatic_range;
  Extent weight;
  Extent remapping;

  bool has_raw_ids() const { return remapping.row_bytes == sizeof(IdBucket); }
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

/// What somebody else has put in a safetensors file.
struct Extras {
  struct Tensor {
    std::string name;
    std::string entry;  ///< Its JSON in the header.
    Extent extent;      ///< As rows of one byte.
  };
  std::vector<Tensor> tensors;
  std::map<std::string, std::string> metadata;
  bool beside_tables = false;  ///< Whether it is a file of embeddings too.
};

/// Another kind of file has none. It fails on a sound safetensors file whose tables it cannot read,
/// such as one from a later release.
Extras read_extras(const File& file);

/// A tensor of a file to be written: an array of table `index`, or the extra tensor `index`.
struct Part {
  enum Kind : uint8_t { weight, remapping, format, extra };
  Kind kind;
  int64_t index;
  Extent extent;
};

/// A file's first bytes, and the tensors that follow them, in order.
struct Layout {
  std::string header;
  std::vector<Part> parts;
};

/// Validates `contents`, and sets its offsets.
Layout lay_out(Contents& contents, const Extras& extras);

}  // namespace opsmith::ops::serving
