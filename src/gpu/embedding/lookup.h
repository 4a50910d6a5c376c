#pragma once

// The kernels that read tables. A group of threads takes a few bags, and each thread some columns.

#include "gpu/dialect.h"

#include "gpu/embedding/batch.h"
#include "gpu/embedding/row_sum.h"

namespace opsmith::gpu {

OPSMITH_DEVICE float decay_of(const Decay& decay, const BagSegment& segment, int64_t row) {
  if (decay.steps == nullptr) return 1;
  return decay_factor(decay.settings, decay.steps[segment.table].get(row));
}

OPSMITH_DEVICE void write_decayed_weights(const DecayWeights& task) {
  const Batch& batch = task.batch;
  Group{0}.for_each(batch.offsets[0], batch.id_count, [&](int64_t i) {
    const BagSegment& segment = segment_of(batch, i);
    const int64_t row = repaired_id(batch, segment, batch.ids[i]);
    const float factor = row == no_row ? 1.0F : decay_of(task.decay, segment, row);
    task.out[i] = batch.sample_weights != nullptr ? factor * batch.sample_weights[i] : factor;
  });
}

class SegmentLookup {
 public:
  OPSMITH_DEVICE SegmentLookup(const Lookup& task, int64_t number)
      : batch_(task.batch),
        segment_(task.batch.segments[number]),
        table_(task.tables[segment_.table]),
        group_{table_.group_shift},
        share_shift_(task.share_shift),
        // Without pooling each id is a bag, and the first segment zeroes the rows of ids in none.
        first_bag_(pooled() || number == 0 ? 0 : first_id_of(batch_, segment_)),
        end_bag_(pooled() ? segment_.bags : end_id_of(batch_, segment_)) {}

  /// Does nothing for a table of another kind. A kernel for all kinds would need more registers.
  template <Encoding encoding, bool whole>
  OPSMITH_DEVICE void run() const {
    if (table_.encoding != encoding || table_.whole_packets != whole) return;
    const auto decoder = decoder_of<encoding, whole>(table_);
    bool faulty = false;
    for_each_share([&](int64_t bag, int64_t end) { faulty |= sum_bags(decoder, bag, end); });
    if (!faulty || group_.lane() != 0) return;
    for_each_share([&](int64_t bag, int64_t end) { report_faults(start_of(bag), start_of(end)); });
  }

 private:
  OPSMITH_DEVICE bool pooled() const { return batch_.pooling != Pooling::none; }
  OPSMITH_DEVICE int64_t start_of(int64_t bag) const {
    if (pooled()) return batch_.offsets[segment_.first_bag + bag];
    return bag > batch_.offsets[0] ? bag : batch_.offsets[0];
  }

  template <class Body>
  OPSMITH_DEVICE void for_each_share(const Body& body) const {
    const int64_t bags = int64_t{1} << share_shift_;
    group_.for_each(0, (end_bag_ - first_bag_ + bags - 1) >> share_shift_, [&](int64_t share) {
      const int64_t bag = first_bag_ + share * bags;
      body(bag, bag + bags < end_bag_ ? bag + bags : end_bag_);
    });
  }

  OPSMITH_DEVICE int64_t remapped(int64_t id) const {
    return id == no_row || table_.remapping.data == nullptr ? id : table_.remapping[id];
  }
  OPSMITH_DEVICE bool is_bad_row(int64_t row) const {
    return row != no_row && !below(row, table_.rows.count);
  }

  /// Returns whether it met a fault.
  template <class Decoder>
  OPSMITH_DEVICE bool sum_bags(const Decoder& decoder, int64_t first_bag, int64_t end_bag) const {
    bool faulty = false;
    const auto id_at = [&](int64_t i) { return batch_.ids[i]; };
    const auto term_of = [&](int64_t id, int64_t i) {
      const int64_t row = remapped(repaired_id(batch_, segment_, id));
      faulty |= is_bad_id(batch_, segment_, id) || is_bad_row(row);
      return Term{below(row, table_.rows.count) ? table_.rows.at(row) : nullptr,
                  batch_.sample_weights != nullptr ? batch_.sample_weights[i] : 1.0F};
    };
    const int64_t width = table_.rows.width;
    for (int64_t first = int64_t{Decoder::columns} * group_.lane(); first < width;
         first += int64_t{Decoder::columns} * group_.size()) {
      RowSummer<Decoder, decltype(id_at), decltype(term_of)> summer(
          decoder, start_of(first_bag), start_of(end_bag), first, width, id_at, term_of);
      for (int64_t bag = first_bag; bag < end_bag; ++bag) {
        Packet<float, Decoder::columns> sums{};
        summer.add_until(start_of(bag + 1), sums);
        const float scale = scale_of_bag(batch_, segment_, bag);
#pragma unroll
        for (int c = 0; c < Decoder::columns; ++c) sums[c] *= scale;
        Columns{segment_.output + bag * segment_.output_stride, batch_.output_dtype, first, width}
            .store(sums);
      }
    }
    return faulty;
  }

  OPSMITH_DEVICE void report_faults(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) {
      check_id(batch_, segment_, i);
      const int64_t id = repaired_id(batch_, segment_, batch_.ids[i]);
      if (!is_bad_row(remapped(id))) continue;
      report(batch_.faults, Severity::fatal, IndexFault::remapping, segment_.table, id,
             remapped(id), table_.rows.count);
    }
  }

  const Batch& batch_;
  const BagSegment& segment_;
  const LookupTable& table_;
  Group group_;
  int share_shift_;
  int64_t first_bag_;
  int64_t end_bag_;
};

template <Encoding encoding, bool whole>
OPSMITH_DEVICE void look_up(const Lookup& task) {
  for_each_by_layer(task.batch.segment_count,
                    [&](int64_t segment) { SegmentLookup(task, segment).run<encoding, whole>(); });
}

OPSMITH_DEVICE float sample_weight_gradient(const SampleWeightsGradient& task, const Group& group,
                                            int64_t i) {
  const Batch& batch = task.batch;
  if (i < batch.offsets[0]) return 0;
  const BagSegment& segment = segment_of(batch, i);
  if (group.lane() == 0) check_id(batch, segment, i);
  const int64_t row = repaired_id(batch, segment, batch.ids[i]);
  if (row == no_row || batch.pooling == Pooling::none ||
      (task.feature_flags.data != nullptr && task.feature_flags[segment.feature] == 0)) {
    return 0;
  }
  const Rows& table = task.tables[segment.table].rows;
  const int64_t bag = bag_of(batch, segment, i);
  std::byte* gradient = segment.output + bag * segment.output_stride;
  float sum = 0;
  for (int64_t first = int64_t{trained_columns} * group.lane(); first < table.width;
       first += int64_t{trained_columns} * group.size()) {
    const auto w = Columns{table.at(row), table.dtype, first, table.width}.load<trained_columns>();
    const auto g =
        Columns{gradient, batch.output_dtype, first, table.width}.load<trained_columns>();
#pragma unroll
    for (int c = 0; c < trained_columns; ++c)
      sum = fmaf(w[c], clipped(g[c], task.max_gradient), sum);
  }
  return group.sum(sum) * decay_of(task.decay, segment, row) * scale_of_bag(batch, segment, bag);
}

}  // namespace opsmith::gpu
