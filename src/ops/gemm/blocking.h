#pragma once

// How a product is cut into stretches of k and blocks of the output. Only the stretches affect the
// result, and they depend on neither the threads nor the caches.

#include <cstdint>
#include <span>
#include <vector>

#include "ops/gemm/engine.h"

namespace opsmith::ops::gemm {

/// All three are in steps.
struct Stretch {
  int64_t first;
  int64_t steps;
  int64_t left_first;  ///< Where it begins in a packed left row.
};

/// One block of the output. Its columns are counted in the right operand.
struct OutputBlock {
  LeftBlock left;
  int64_t first_column;
  int64_t end_column;
};

class Blocking {
 public:
  /// `left_row_bytes` is about what packing takes for each row.
  Blocking(const Context& context, const Product& product, int64_t left_row_bytes, bool gated);

  int workers() const { return workers_; }
  int64_t tasks() const { return tasks_; }
  /// Blocks that share left rows have consecutive numbers.
  int64_t blocks() const { return batch_ * row_blocks_ * groups_ * column_blocks_; }
  OutputBlock block(int64_t number) const;

  std::span<const Stretch> stretches(int64_t part) const {
    return std::span(stretches_).subspan(parts_[part].first_stretch, parts_[part].stretches);
  }
  const RowMap& row_map(int64_t part) const { return parts_[part].out; }

  int64_t row_blocks() const { return row_blocks_; }
  int64_t most_rows() const { return most_rows_; }
  int64_t most_panels() const { return most_panels_; }
  int64_t most_steps() const { return most_steps_; }

 private:
  struct PartBlocks {
    int64_t rows;
    RowMap out;
    int64_t first_stretch;
    int64_t stretches = 0;
    int64_t first_block = 0;
    int64_t blocks = 0;
  };

  void add_part(const Product& product, int64_t rows, std::span<const DepthRange> ranges,
                const RowMap& out);
  void cut_rows(const Product& product, int64_t left_row_bytes, int64_t tasks_each);

  int64_t batch_, groups_, first_column_, columns_, panel_columns_;
  int workers_;
  std::vector<PartBlocks> parts_;
  std::vector<Stretch> stretches_;
  int64_t most_steps_ = 0;
  int64_t row_grain_ = 1;  ///< Blocks start at multiples of this many rows.
  int64_t row_blocks_ = 0, most_rows_ = 0;
  int64_t column_blocks_ = 1, most_panels_ = 1;
  int64_t tasks_ = 1;
};

}  // namespace opsmith::ops::gemm
