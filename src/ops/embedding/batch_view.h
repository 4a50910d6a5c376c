#pragma once

// Reading a valid batch, and dividing it among tasks. Nothing here allocates.

#include <cstdint>
#include <utility>

#include "kernels/embedding/kernels.h"
#include "ops/embedding/layout.h"
#include "opsmith/function_ref.h"

namespace opsmith::ops::embedding {

/// Bags [first, last) of a segment. Without pooling, each id counts as a bag.
struct Piece {
  const Segment* segment;
  int64_t first;
  int64_t last;
};

/// How a batch is shared out. Each stripe is the same share of every segment's bags, and has an
/// equal number of tasks.
struct BatchDivision {
  int workers;
  int64_t stripes;
  int64_t tasks;
};

/// What a batch's shapes and options decide.
struct BatchShape {
  BatchShape(const Check& check, Shapes shapes, const EmbeddingBatch& batch,
             const EmbeddingOptions& options)
      : tables(std::move(shapes)),
        pooling(options.pooling),
        layout(check, tables, batch, options) {}

  /// The bytes that looking up one id of a segment touches, or writing one of its bags.
  int64_t row_cost(const Segment& segment) const;
  BatchDivision divide(const Context& context, int64_t cost) const;

  Shapes tables;
  Pooling pooling;
  Layout layout;
};

/// It borrows the shape and the arrays, whose offsets have been checked.
class BatchView {
 public:
  BatchView(const BatchShape& shape, IndexArray ids, IndexArray offsets,
            const float* sample_weights)
      : shape_(&shape), ids_(ids), offsets_(offsets), sample_weights_(sample_weights) {}

  const Layout& layout() const { return shape_->layout; }
  /// The ids before this position belong to no bag.
  int64_t first_id() const { return offsets_[0]; }

  Piece whole(const Segment& segment) const;
  /// The piece, with the per-sample weights as its scales.
  Bags bags(const Piece& piece) const;
  int64_t id_count(const Piece& piece) const;
  /// Without pooling, zeroes the rows of `out` for the ids before `first_id`.
  void zero_unused_rows(const View& out) const;
  /// The piece's rows of `output`, which has the output's shape and contiguous rows.
  Rows output_rows(const Piece& piece, const ConstView& output) const;

  /// The bytes that looking up the piece, or the whole batch, touches.
  int64_t cost(const Piece& piece) const;
  int64_t cost() const;
  /// The first bag of the piece before which it costs at least so much, or else its end.
  int64_t bag_at_cost(const Piece& piece, int64_t wanted) const;

  /// Calls `body` on the pieces of one task, which together cost an even share of their stripe.
  void for_each_piece(const BatchDivision& division, int64_t task,
                      FunctionRef<void(const Piece&)> body) const;
  /// Calls `body(piece, worker)` on all the pieces, on the threads.
  void for_each_piece(const Context& context, const BatchDivision& division,
                      FunctionRef<void(const Piece&, int)> body) const;
  BatchDivision divide(const Context& context) const { return shape_->divide(context, cost()); }

 protected:
  BatchView() = default;

  const BatchShape* shape_ = nullptr;
  IndexArray ids_{};
  IndexArray offsets_{};
  const float* sample_weights_ = nullptr;
};

}  // namespace opsmith::ops::embedding
