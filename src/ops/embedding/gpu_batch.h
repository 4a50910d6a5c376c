#pragma once

// Handing batches and tables to GPU kernels.

#include <cstdint>
#include <vector>

#include "gpu/embedding/arguments.h"
#include "ops/embedding/batch.h"
#include "runtime/gpu/call.h"

namespace opsmith::ops::embedding {

/// Queues the check of the offsets. Each kernel checks the ids as it reads them. `output`, or its
/// gradient, has been checked and has contiguous rows.
gpu::Batch send_batch(gpu::Call& call, const Shapes& tables, const Layout& layout,
                      const EmbeddingBatch& batch, const ConstView& output,
                      const EmbeddingOptions& options, Pruning pruning = Pruning::refused);

/// 2 to this many threads, up to `most`, cover a row of `width` at `columns` each.
int group_shift_for(int64_t width, int columns, int most);
/// For the training kernels, whose groups are within a warp.
int trained_group_shift(Tables tables);

/// `rows.width` counts values, of `bits` each.
gpu::LookupTable lookup_table(const Rows& rows, gpu::Encoding encoding, int bits);

void launch_lookup(gpu::Call& call, const gpu::Batch& batch, const Layout& layout,
                   const std::vector<gpu::LookupTable>& tables,
                   const gpu::LookupTable* sent_tables);

}  // namespace opsmith::ops::embedding
