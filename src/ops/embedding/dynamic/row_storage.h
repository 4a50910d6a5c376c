#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "ops/embedding/tables.h"
#include "opsmith/dynamic_embedding.h"
#include "runtime/growing_memory.h"

namespace opsmith::ops::embedding {

/// The weights of a table that grows, and its optimizer state.
class RowStorage {
 public:
  RowStorage(const DynamicTableOptions& table, const DynamicEmbeddingOptions& options);

  void reserve(int64_t rows);
  /// The first `rows` rows.
  EmbeddingTable view(int64_t rows) const;
  int64_t row_bytes() const;

  /// Gives each row the first value of its id, and clears its state.
  void start_afresh(Isa isa, std::span<const int32_t> rows, const int64_t* ids) const;

 private:
  struct Array {
    int64_t row_bytes() const { return width * size_of(dtype); }

    int64_t width = 0;  ///< Zero if the optimizer has no such array.
    bool per_row = false;
    DType dtype = DType::float32;
    GrowingMemory memory{};
  };

  std::array<Array, table_arrays.size()> arrays_;
  float init_range_;
  PhiloxKey key_;
};

}  // namespace opsmith::ops::embedding
