#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/embedding/kernels.h"
#include "ops/common/contiguous.h"
#include "ops/embedding/batch_view.h"
#include "ops/embedding/padding.h"

namespace opsmith::ops::embedding {

/// Whether id -1 is allowed even under `BoundsCheck::fatal`.
enum class Pruning : uint8_t { refused, allowed };

/// The batch of a single call, whose shapes, offsets and ids have been checked, and perhaps
/// repaired.
class CheckedBatch : public BatchView {
 public:
  CheckedBatch(const Check& check, const Context& context, Shapes tables,
               const EmbeddingBatch& batch, const EmbeddingOptions& options,
               Pruning pruning = Pruning::refused);

  /// Takes the ids of padding rows out of their bags, or without pooling makes them name no row.
  /// The ids that stay in bags move to the end, so their positions change but `id_count` does not.
  void leave_out_padding();
  /// Moves a value for each id back to where the caller had that id, and gives padding a zero.
  void restore_positions(float* values) const;

  const BoundsReport& report() const { return report_; }
  using BatchView::id_count;
  int64_t id_count() const { return given_ids_.size(0); }
  /// Checks `out`, and zeroes the rows of ids that belong to no bag.
  void prepare_output(const Check& check, const View& out) const;

 private:
  std::unique_ptr<BatchShape> own_shape_;
  Contiguous given_ids_;
  Contiguous given_offsets_;
  Contiguous given_sample_weights_;
  // These may replace the caller's arrays in the view.
  std::vector<int64_t> repaired_offsets_;
  UnpaddedBatch unpadded_;
  BoundsReport report_;
};

/// Writes to `scales`, for each id of `bags`, its global-decay factor times its present scale.
void decayed_scales(const EmbeddingTable& table, const GlobalDecay& decay, const Bags& bags,
                    float* scales);

/// Checks an incoming gradient against the batch, and makes its rows contiguous.
Contiguous checked_gradient(const Check& check, const Context& context, const CheckedBatch& batch,
                            const ConstView& gradient);

}  // namespace opsmith::ops::embedding
