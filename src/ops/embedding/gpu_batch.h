#pragma once

// Handing batches and tables to GPU kernels.

#include <cstdint>
#include <vector>

#include "gpu/embedding/arguments.h"
#include "ops/embedding/batch.h"
#include "runtime/gpu/call.h"

namespace opsmith::ops::embedding {

/// A batch on its way to the device. `output`, or its gradient, has been checked and has contiguous
/// rows. Each kernel checks the ids as it reads them.
class SentBatch {
 public:
  SentBatch(gpu::Call& call, const Shapes& tables, const Layout& layout,
            const EmbeddingBatch& batch, const ConstView& output, const EmbeddingOptions& options,
            Pruning pruning = Pruning::refused);

  /// Queues a kernel that checks and repairs the offsets, unless it has done so already.
  void check_offsets();
  /// Does that too.
  gpu::SegmentedBatch with_segments();

  gpu::Batch batch;
  std::vector<gpu::BagSegment> segments;

 private:
  gpu::Call& call_;
  bool offsets_checked_ = false;
};

/// 2 to this many threads, within a warp, cover a row of `width` at `columns` each.
int group_shift_for(int64_t width, int columns);
/// For the training kernels, whose threads take a quad each.
int trained_group_shift(Tables tables);

struct EncodedTable {
  gpu::LookupTable table;
  gpu::Encoding encoding;
  int bits;  ///< Of a value.
};

void launch_lookup(gpu::Call& call, SentBatch& sent, const std::vector<EncodedTable>& tables);

}  // namespace opsmith::ops::embedding
