#pragma once

// Listing a step's occurrences and, once they are sorted, summing each row's gradient. The order
// of a sum depends only on the batch, so there are no atomics and results repeat bit for bit.

#include "gpu/dialect.h"

#include "gpu/embedding/batch.h"
#include "gpu/embedding/row_sum.h"

namespace opsmith::gpu {

OPSMITH_DEVICE void list_occurrence(const ListOccurrences& task, int64_t i) {
  const SegmentedBatch& batch = task.batch;
  const OccurrenceList& list = task.list;
  const int64_t source = task.first_source + i;
  int64_t row = list.row_count;
  if (i >= batch.offsets[0]) {
    const BagSegment& segment = segment_of(batch, i);
    check_id(batch, segment, i);
    const int64_t id = repaired_id(batch, segment, batch.ids[i]);
    if (id != no_row) row = list.tables[segment.table].first_row + id;
    const int64_t bag = batch.pooling == Pooling::none ? i : bag_of(batch, segment, i);
    const float weight = batch.sample_weights != nullptr ? batch.sample_weights[i] : 1.0F;
    list.sources[source] = {segment.output + bag * segment.output_stride,
                            scale_of_bag(batch, segment, bag) * weight};
  }
  list.keys[source] = static_cast<uint64_t>(row) << list.source_bits | source;
}

OPSMITH_DEVICE int64_t row_at(const OccurrenceList& list, int64_t i) {
  return static_cast<int64_t>(list.keys[i] >> list.source_bits);
}

OPSMITH_DEVICE const TrainedTable& table_of(const OccurrenceList& list, int64_t row) {
  return list.tables[first_position(0, list.table_count - 1, [&](int64_t table) {
    return list.tables[table + 1].first_row > row;
  })];
}

/// Where the occurrences of the row at `begin` end. Most rows have few, so it gallops.
OPSMITH_DEVICE int64_t end_of_run(const OccurrenceList& list, int64_t begin) {
  const int64_t row = row_at(list, begin);
  const auto past = [&](int64_t i) { return i >= list.count || row_at(list, i) != row; };
  int64_t reach = 1;
  while (!past(begin + reach)) reach *= 2;
  return first_position(begin + reach / 2 + 1, begin + reach, past);
}

template <class T, bool whole>
struct GradientDecoder : FloatDecoder<T, whole> {
  OPSMITH_DEVICE Quad values(const typename FloatDecoder<T, whole>::Raw& raw) const {
    Quad values = FloatDecoder<T, whole>::values(raw);
#pragma unroll
    for (int c = 0; c < quad_columns; ++c) values[c] = clipped(values[c], limit);
    return values;
  }
  float limit;
};

/// Adds one quad of terms [begin, end) to `sums`.
template <class Decoder, class KeyOf, class TermOf>
OPSMITH_DEVICE void add_quads(const Decoder& decoder, int64_t begin, int64_t end, int64_t first,
                              int64_t width, const KeyOf& key_of, const TermOf& term_of,
                              Quad& sums) {
  const RowPart<Decoder> part{decoder, static_cast<int>(first), static_cast<int>(width)};
  Packet<Quad, 1> total{{sums}};
  add_rows(part, begin, end, key_of, term_of, total, [](int64_t) {});
  sums = total[0];
}

OPSMITH_DEVICE void add_occurrences(const Update& task, int64_t begin, int64_t end, int64_t first,
                                    int64_t width, Quad& sums) {
  const OccurrenceList& list = task.list;
  const auto add = [&](const auto& decoder) {
    const auto source_of = [&](int64_t i) {
      return static_cast<int64_t>(list.keys[i] & ((uint64_t{1} << list.source_bits) - 1));
    };
    const auto term_of = [&](int64_t source, int64_t) {
      return Term{list.sources[source].gradient, list.sources[source].scale};
    };
    add_quads(decoder, begin, end, first, width, source_of, term_of, sums);
  };
  const auto limit = static_cast<float>(task.step->settings.max_gradient);
  with_float_type(task.gradient_dtype, [&]<class T>(T) {
    if (task.whole_packets) return add(GradientDecoder<T, true>{{}, limit});
    add(GradientDecoder<T, false>{{}, limit});
  });
}

OPSMITH_DEVICE void sum_stretch(const Update& task, const Group& group, int64_t stretch) {
  const int64_t begin = stretch * stretch_length;
  const int64_t row = row_at(task.list, begin);
  if (row == task.list.row_count || row != row_at(task.list, begin + stretch_length - 1)) return;
  const int64_t width = table_of(task.list, row).rows.weights.width;
  for (int64_t first = int64_t{quad_columns} * group.lane(); first < width;
       first += int64_t{quad_columns} * group.size()) {
    Quad sums{};
    add_occurrences(task, begin, begin + stretch_length, first, width, sums);
    task.stretch_sums.at<Quad>(stretch)[first / quad_columns] = sums;
  }
}

/// Some columns of the gradient of the row whose occurrences are [begin, end).
OPSMITH_DEVICE Quad gradient_of_run(const Update& task, int64_t begin, int64_t end, int64_t first,
                                    int64_t width) {
  const int64_t first_stretch = divide_up(begin, stretch_length);
  const int64_t end_stretch = end / stretch_length;
  Quad sums{};
  // The occurrences before the stretches, then the stretches, then those after.
  for (bool stretches_left = first_stretch < end_stretch;; stretches_left = false) {
    add_occurrences(task, begin, stretches_left ? first_stretch * stretch_length : end, first,
                    width, sums);
    if (!stretches_left) return sums;
    add_quads(
        FloatDecoder<float, true>{}, first_stretch, end_stretch, first, width,
        [](int64_t stretch) { return stretch; },
        [&](int64_t stretch, int64_t) { return Term{task.stretch_sums.at(stretch), 1}; }, sums);
    begin = end_stretch * stretch_length;
  }
}

}  // namespace opsmith::gpu
