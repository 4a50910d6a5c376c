#pragma once

#include <cstdint>
#include <vector>

#include "kernels/embedding/kernels.h"
#include "ops/common/contiguous.h"
#include "ops/embedding/layout.h"
#include "ops/embedding/padding.h"

namespace opsmith::ops::embedding {

/// Bags [first, last) of a segment: one task's work. Without pooling, each id counts as a bag.
struct Piece {
  const Segment* segment;
  int64_t first;
  int64_t last;
};

/// Whether id -1 is allowed even under `BoundsCheck::fatal`.
enum class Pruning : uint8_t { refused, allowed };

/// A batch whose shapes, offsets and ids have been checked, ready to be cut into pieces.
class CheckedBatch {
 public:
  CheckedBatch(const Check& check, const Context& context, Shapes tables,
               const EmbeddingBatch& batch, const EmbeddingOptions& options,
               Pruning pruning = Pruning::refused);

  /// Takes the ids of padding rows out of their bags, or without pooling makes them name no row.
  /// The ids that stay in bags move to the end, so their positions change but `id_count` does not.
  void leave_out_padding();
  /// Moves a value for each id back to where the caller had that id, and gives padding a zero.
  void restore_positions(float* values) const;

  const Layout& layout() const { return layout_; }
  const BoundsReport& report() const { return report_; }
  int64_t id_count() const { return given_ids_.size(0); }
  /// The ids before this position belong to no bag.
  int64_t first_id() const { return offsets_[0]; }

  Piece whole(const Segment& segment) const;
  /// The piece, with the per-sample weights as its scales.
  Bags bags(const Piece& piece) const;
  int64_t id_count(const Piece& piece) const;
  /// Checks `out`, and zeroes the rows of ids that belong to no bag.
  void prepare_output(const Check& check, const View& out) const;
  /// The piece's rows of `output`, which has the output's shape and contiguous rows.
  Rows output_rows(const Piece& piece, const ConstView& output) const;

  /// The bytes that looking up the piece, or the whole batch, touches.
  int64_t cost(const Piece& piece) const;
  int64_t cost() const;
  /// Appends parts of `piece` that cost about `task_cost` each.
  void cut(const Piece& piece, int64_t task_cost, std::vector<Piece>& pieces) const;
  /// The batch in pieces, ordered so that each worker's share has its own samples or tables.
  std::vector<Piece> pieces(int workers) const;

 private:
  Shapes tables_;
  Pooling pooling_;
  Layout layout_;
  Contiguous given_ids_;
  Contiguous given_offsets_;
  Contiguous given_sample_weights_;
  std::vector<int64_t> repaired_offsets_;
  UnpaddedBatch unpadded_;
  // What kernels read: the caller's arrays, or those that replace them.
  IndexArray ids_;
  IndexArray offsets_;
  const float* sample_weights_;
  BoundsReport report_;
};

/// Writes to `scales`, for each id of `bags`, its global-decay factor times its present scale.
void decayed_scales(const EmbeddingTable& table, const GlobalDecay& decay, const Bags& bags,
                    float* scales);

/// Checks an incoming gradient against the batch, and makes its rows contiguous.
Contiguous checked_gradient(const Check& check, const Context& context, const CheckedBatch& batch,
                            const ConstView& gradient);

}  // namespace opsmith::ops::embedding
