#pragma once

// The kernels that write a number for each id: its weight under global decay, and the gradient of
// its per-sample weight.

#include "gpu/dialect.h"

#include "gpu/embedding/batch.h"
#include "gpu/embedding/row_sum.h"

namespace opsmith::gpu {

OPSMITH_DEVICE float decay_of(const Decay& decay, const BagSegment& segment, int64_t row) {
  if (decay.steps == nullptr) return 1;
  return decay_factor(decay.settings, decay.steps[segment.table].get(row));
}

OPSMITH_DEVICE void write_decayed_weights(const DecayWeights& task) {
  const SegmentedBatch& batch = task.batch;
  Group{0}.for_each(batch.offsets[0], batch.id_count, [&](int64_t i) {
    const BagSegment& segment = segment_of(batch, i);
    const int64_t row = repaired_id(batch, segment, batch.ids[i]);
    const float factor = row == no_row ? 1.0F : decay_of(task.decay, segment, row);
    task.out[i] = batch.sample_weights != nullptr ? factor * batch.sample_weights[i] : factor;
  });
}

OPSMITH_DEVICE float sample_weight_gradient(const SampleWeightsGradient& task, const Group& group,
                                            int64_t i) {
  const SegmentedBatch& batch = task.batch;
  if (i < batch.offsets[0]) return 0;
  const BagSegment& segment = segment_of(batch, i);
  if (group.lane() == 0) check_id(batch, segment, i);
  const int64_t row = repaired_id(batch, segment, batch.ids[i]);
  if (row == no_row || batch.pooling == Pooling::none ||
      (task.feature_flags.data != nullptr && task.feature_flags[segment.feature] == 0)) {
    return 0;
  }
  const Rows& table = task.tables[segment.table];
  const int64_t bag = bag_of(batch, segment, i);
  std::byte* gradient = segment.output + bag * segment.output_stride;
  float sum = 0;
  for (int64_t first = int64_t{quad_columns} * group.lane(); first < table.width;
       first += int64_t{quad_columns} * group.size()) {
    const auto w = Columns{table.at(row), table.dtype, first, table.width}.load<quad_columns>();
    const auto g = Columns{gradient, batch.output_dtype, first, table.width}.load<quad_columns>();
#pragma unroll
    for (int c = 0; c < quad_columns; ++c) sum = fmaf(w[c], clipped(g[c], task.max_gradient), sum);
  }
  return group.sum(sum) * decay_of(task.decay, segment, row) * scale_of_bag(batch, segment, bag);
}

}  // namespace opsmith::gpu
