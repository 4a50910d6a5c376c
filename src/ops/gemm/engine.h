#pragma once

// The one blocked, threaded matrix product. Operands differ only in how they are packed.
//
// The left operand is packed once, for all threads. A task then takes a block of the output. For
// each stretch of k, it prepares one right panel at a time, and passes over it the block's left
// rows, which stay in the second-level cache. Its sums go through the epilogue last.

#include <cstdint>
#include <optional>

#include "kernels/gemm/kernels.h"
#include "opsmith/context.h"

namespace opsmith::ops::gemm {

/// Left rows as the microkernels read them: stretch by stretch, and within that row by row.
struct LeftRows {
  std::byte* data;
  int64_t row_stride;
  int64_t stretch_stride;
  RunStart* starts = nullptr;  ///< [run][row], for integers.
  int64_t starts_stride = 0;

  LeftRows from_row(int64_t row) const {
    return {data + row * row_stride, row_stride, stretch_stride,
            starts == nullptr ? nullptr : starts + row, starts_stride};
  }
};

class Left {
 public:
  virtual ~Left() = default;
  /// The operand's own rows, if they need no conversion.
  virtual std::optional<Rows> as_is() const { return std::nullopt; }
  virtual void pack(int64_t first_row, int64_t count, const LeftRows& to) const = 0;
};

/// Equally spaced runs of memory.
struct Region {
  const std::byte* data;
  int64_t runs;
  int64_t run_bytes;
  int64_t stride;
};

/// Panels [first, last) for some rows, over all of k.
struct FewRows {
  int64_t product_rows;  ///< The way may depend on this. `rows` depends on the threads.
  int64_t rows;
  int64_t first;
  int64_t last;
  Tile tile;
  int64_t stretch_stride;
};

class Right {
 public:
  virtual ~Right() = default;
  /// Points `tile` at its steps of the panel from `first_step` on. `buffer` has room for them
  /// twice.
  virtual void prepare(int64_t panel, int64_t first_step, Tile& tile, std::byte* buffer) const = 0;
  /// Says that `prepare` will be called with these next, and returns what is worth prefetching.
  virtual Region upcoming(int64_t panel, int64_t first_step, int64_t steps) const = 0;
  /// Whether `prepare` only copies the steps to `buffer`, slowly enough to be worth doing just
  /// once.
  virtual bool worth_keeping() const { return false; }
  /// Does a task whole, if it has a faster way for so few rows.
  virtual bool multiply_few(const FewRows& /*task*/) const { return false; }
};

struct Product {
  Arithmetic arithmetic;
  int64_t rows;
  int64_t columns;  ///< A complex number counts as two.
  int64_t steps;
  int64_t run_steps = 0;  ///< For integers. It divides `stretch_steps`.
};

/// In the scheduler's unit.
int64_t cost_of(const Product& product);

/// Takes the output a piece at a time, row of pieces by row of pieces, as each is finished.
class Pieces {
 public:
  struct Size {
    int64_t rows;
    int64_t columns;  ///< A multiple of a panel's width.
  };
  struct Place {
    int64_t row, column, rows, columns;
  };

  virtual ~Pieces() = default;
  /// Called once, even for an empty product.
  virtual Size begin() = 0;
  virtual Rows open(const Place& place) = 0;
  virtual void close(const Place& place) = 0;
};

void multiply(const Context& context, const Product& product, const Left& left, const Right& right,
              const Epilogue& epilogue, Pieces* pieces = nullptr);

}  // namespace opsmith::ops::gemm
