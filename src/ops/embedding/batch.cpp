#include "ops/embedding/batch.h"

#include <algorithm>
#include <utility>

#include "ops/embedding/bounds.h"

namespace opsmith::ops::embedding {

CheckedBatch::CheckedBatch(const Check& check, const Context& context, Shapes tables,
                           const EmbeddingBatch& batch, const EmbeddingOptions& options,
                           Pruning pruning)
    : own_shape_(std::make_unique<BatchShape>(check, std::move(tables), batch, options)),
      given_ids_(context, batch.indices),
      given_offsets_(context, batch.offsets),
      given_sample_weights_(
          context, options.pooling == Pooling::none ? ConstView() : batch.per_sample_weights) {
  shape_ = own_shape_.get();
  ids_ = given_ids_.indices();
  offsets_ = given_offsets_.indices();
  sample_weights_ = given_sample_weights_.as<float>();
  Violations violations(check, options.bounds_check);
  const int64_t bag_count = batch.offsets.size(0) - 1;
  if (!offsets_valid(context, offsets_, bag_count, id_count())) {
    repaired_offsets_.resize(bag_count + 1);
    repair_offsets(offsets_, bag_count, id_count(), violations, repaired_offsets_.data());
    offsets_ = {repaired_offsets_.data()};
  }
  // Kernels repair ids as they read them, so this pass is only for saying what was wrong.
  if (options.bounds_check == BoundsCheck::ignore) return;

  std::vector<BagRange> ranges;
  ranges.reserve(layout().segments.size());
  for (const Segment& segment : layout().segments) {
    ranges.push_back(
        {segment.first_bag, segment.first_bag + segment.bags, shape_->tables[segment.table].rows});
  }
  const int64_t least_id =
      options.bounds_check == BoundsCheck::fatal && pruning == Pruning::refused ? 0 : no_row;
  find_bad_ids(context, ids_, offsets_, ranges, least_id,
               [&](int64_t range, int64_t bag, int64_t i) {
                 const Segment& segment = layout().segments[range];
                 violations.add(pattern_of(IndexFault::id), ids_[i], i, segment.feature,
                                segment.first_sample + bag - segment.first_bag, ranges[range].rows,
                                TableLabel{shape_->tables, segment.table});
               });
  report_ = violations.report();
}

void CheckedBatch::leave_out_padding() {
  const auto padded = [](const TableShape& table) { return table.padding_row != no_row; };
  if (std::ranges::none_of(shape_->tables, padded)) return;
  if (shape_->pooling == Pooling::none) {
    unpadded_.ids = blank_padding(shape_->tables, layout(), ids_, offsets_, id_count());
  } else {
    unpadded_ =
        remove_padding(shape_->tables, layout(), ids_, offsets_, sample_weights_, id_count());
    offsets_ = {unpadded_.offsets.data()};
    if (sample_weights_ != nullptr) sample_weights_ = unpadded_.sample_weights.data();
  }
  ids_ = {unpadded_.ids.data()};
}

void CheckedBatch::restore_positions(float* values) const {
  // An id only ever moved toward the end, so no value is overwritten before it is read.
  int64_t from = first_id();
  for (size_t i = 0; i < unpadded_.kept.size(); ++i) {
    values[i] = unpadded_.kept[i] != 0 ? values[from++] : 0.0F;
  }
}

void CheckedBatch::prepare_output(const Check& check, const View& out) const {
  layout().check_output(check, out);
  zero_unused_rows(out);
}

void decayed_scales(const EmbeddingTable& table, const GlobalDecay& decay, const Bags& bags,
                    float* scales) {
  const RowSteps steps{rows_of(table.row_steps)};
  for (int64_t i = bags.start(bags.first); i < bags.start(bags.last); ++i) {
    const int64_t row = row_of(bags.ids[i], steps.rows.count);
    const float factor = row == no_row ? 1.0F : decay_factor(decay, steps.get(row));
    scales[i] = bags.scales != nullptr ? factor * bags.scales[i] : factor;
  }
}

Contiguous checked_gradient(const Check& check, const Context& context, const CheckedBatch& batch,
                            const ConstView& gradient) {
  batch.layout().check_gradient(check, gradient);
  return {context, gradient, gradient.rank() - 1};
}

}  // namespace opsmith::ops::embedding
