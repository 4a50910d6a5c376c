#pragma once

// The one blocked, threaded matrix product. Linear layers, `gemm` and convolutions differ only in
// how their operands are packed.
//
// A worker takes a block of the output. It packs the block's left rows into its own memory, and
// keeps them for its next block. For each stretch of k, it prepares one right panel at a time, and
// passes the left rows, which stay in the second-level cache, over it. The last stretch's sums go
// through the epilogue. No block waits for another, so a product is a single phase.

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/gemm/kernels.h"
#include "ops/gemm/epilogue.h"
#include "runtime/planner.h"

namespace opsmith::ops::gemm {

/// Consecutive k. In a part, `first` is a multiple of 8.
struct DepthRange {
  int64_t first;
  int64_t count;
};

/// Which rows of the output a part's rows are. They come in runs, and the runs in images.
struct RowMap {
  int64_t first = 0;
  int64_t run = INT64_MAX;  ///< How many rows a run has, and how far apart they are.
  int64_t step = 1;
  int64_t runs = 1;  ///< How many runs an image has, and how far apart they start.
  int64_t run_step = 0;
  int64_t image_step = 0;
};

/// Rows that need only some of k. A packed left row of a part has its ranges one after another.
struct Part {
  int64_t rows;
  std::vector<DepthRange> ranges;
  RowMap out{};
};

struct Product {
  const Microkernel* kernel;
  int64_t rows;
  /// The output's columns, in each group. A complex number counts as two, here and in `depth`.
  int64_t columns;
  int64_t depth;
  int64_t first_column = 0;  ///< Where they begin in the right operand.
  int64_t batch = 1;
  /// Each group multiplies left rows of its own by the next `columns` of the right operand.
  int64_t groups = 1;
  std::vector<Part> parts{};  ///< If there are none, all the rows need all of k.
  int64_t run = 0;            ///< For a scaled microkernel: the k in a run.
  bool few_rows = false;      ///< Whether `Right::multiply_rows` does the work, without tiles.
  bool own_tiles = false;     ///< The same, but for any number of rows, which come in blocks.
  /// Whether to find the sums of the right columns as the product goes, by a left row of ones.
  bool sums_columns = false;
};

/// How many steps the microkernel takes for so many k.
int64_t steps_for(const Microkernel& kernel, int64_t depth);

/// In the scheduler's unit.
int64_t cost_of(const Product& product);

struct LeftBlock {
  int64_t batch;
  int64_t group;
  int64_t part;
  int64_t first_row;
  int64_t rows;

  bool operator==(const LeftBlock&) const = default;
};

/// Left rows as a microkernel reads them.
struct LeftRows {
  const std::byte* data;
  int64_t stride;
  const float* run_totals = nullptr;  ///< As in `Tiles`.
  int64_t run_totals_stride = 0;
  OperandSummaries summaries{};
};

class Left {
 public:
  virtual ~Left() = default;
  /// The memory that `pack` needs for so many rows.
  virtual int64_t bytes(int64_t rows) const = 0;
  virtual LeftRows pack(const Frame& frame, const LeftBlock& block, std::byte* memory) const = 0;
};

/// Some steps of one panel of the right operand.
struct PanelStretch {
  int64_t batch;
  int64_t panel;
  int64_t first_step;
  int64_t steps;
};

/// Equally spaced runs of memory.
struct Region {
  const std::byte* data;
  int64_t runs;
  int64_t run_bytes;
  int64_t stride;
};

class Right {
 public:
  virtual ~Right() = default;
  /// Points `tiles` at the stretch, and at its scales if it has any. `buffer` has room for twice
  /// its steps, rounded up to 8. A product with `own_tiles` calls neither this nor `upcoming`.
  virtual void prepare(const Frame& /*frame*/, const PanelStretch& /*stretch*/, Tiles& /*tiles*/,
                       std::byte* /*buffer*/) const {}
  /// Says that `prepare` will be called for this stretch next, and returns what to prefetch.
  virtual Region upcoming(const Frame& /*frame*/, const PanelStretch& /*stretch*/) const {
    return {};
  }
  /// Whether `prepare` only copies to `buffer`, slowly enough to be worth doing just once.
  virtual bool worth_keeping() const { return false; }
  /// The sum of each column, if it is known. Each takes 4 bytes.
  virtual const std::byte* column_sums() const { return nullptr; }
  /// Writes the products of `sums.count` left rows with the panels that `sums.width` columns take
  /// up, from `first_panel` on. It is called only for a product with `few_rows` or `own_tiles`.
  virtual void multiply_rows(const Frame& /*frame*/, int64_t /*batch*/, const LeftRows& /*left*/,
                             int64_t /*first_panel*/, const Rows& /*sums*/) const {}
};

/// A gated epilogue takes its other half from the `columns` that follow the product's own.
void add_product(Planner& planner, const Product& product, std::shared_ptr<const Left> left,
                 std::shared_ptr<const Right> right, Epilogue epilogue);

}  // namespace opsmith::ops::gemm
