#include "ops/embedding/batch.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/prefetch.h"
#include "base/search.h"
#include "ops/embedding/bounds.h"
#include "runtime/cpu.h"
#include "runtime/tasks.h"

namespace opsmith::ops::embedding {

CheckedBatch::CheckedBatch(const Check& check, const Context& context, Shapes tables,
                           const EmbeddingBatch& batch, const EmbeddingOptions& options,
                           Pruning pruning)
    : tables_(std::move(tables)),
      pooling_(options.pooling),
      layout_(check, tables_, batch, options),
      given_ids_(context, batch.indices),
      given_offsets_(context, batch.offsets),
      given_sample_weights_(context,
                            pooling_ == Pooling::none ? ConstView() : batch.per_sample_weights),
      ids_(given_ids_.indices()),
      offsets_(given_offsets_.indices()),
      sample_weights_(given_sample_weights_.as<float>()) {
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
  ranges.reserve(layout_.segments.size());
  for (const Segment& segment : layout_.segments) {
    ranges.push_back(
        {segment.first_bag, segment.first_bag + segment.bags, tables_[segment.table].rows});
  }
  const int64_t least_id =
      options.bounds_check == BoundsCheck::fatal && pruning == Pruning::refused ? 0 : no_row;
  find_bad_ids(context, ids_, offsets_, ranges, least_id,
               [&](int64_t range, int64_t bag, int64_t i) {
                 const Segment& segment = layout_.segments[range];
                 violations.add(pattern_of(IndexFault::id), ids_[i], i, segment.feature,
                                segment.first_sample + bag - segment.first_bag, ranges[range].rows,
                                TableLabel{tables_, segment.table});
               });
  report_ = violations.report();
}

void CheckedBatch::leave_out_padding() {
  const auto padded = [](const TableShape& table) { return table.padding_row != no_row; };
  if (std::ranges::none_of(tables_, padded)) return;
  if (pooling_ == Pooling::none) {
    unpadded_.ids = blank_padding(tables_, layout_, ids_, offsets_, id_count());
  } else {
    unpadded_ = remove_padding(tables_, layout_, ids_, offsets_, sample_weights_, id_count());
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

Piece CheckedBatch::whole(const Segment& segment) const {
  const int64_t last_bag = segment.first_bag + segment.bags;
  if (pooling_ == Pooling::none) return {&segment, offsets_[segment.first_bag], offsets_[last_bag]};
  return {&segment, segment.first_bag, last_bag};
}

Bags CheckedBatch::bags(const Piece& piece) const {
  return {.ids = ids_,
          .offsets = pooling_ == Pooling::none ? IndexArray{} : offsets_,
          .scales = sample_weights_,
          .mean = pooling_ == Pooling::mean,
          .first = piece.first,
          .last = piece.last};
}

int64_t CheckedBatch::id_count(const Piece& piece) const {
  const Bags range = bags(piece);
  return range.start(piece.last) - range.start(piece.first);
}

void CheckedBatch::prepare_output(const Check& check, const View& out) const {
  layout_.check_output(check, out);
  if (pooling_ != Pooling::none) return;
  const Rows rows = rows_of(out);
  for (int64_t i = 0; i < first_id(); ++i)
    std::memset(rows.at(i), 0, rows.width * size_of(rows.dtype));
}

Rows CheckedBatch::output_rows(const Piece& piece, const ConstView& output) const {
  const Segment& segment = *piece.segment;
  Rows rows = segment_rows(tables_, segment, output);
  rows.data = rows.at(pooling_ == Pooling::none ? piece.first : piece.first - segment.first_bag);
  rows.count = piece.last - piece.first;
  // An output that would not stay cached beside the rows that pass through is better not read
  // before it is written. That made one-hot lookups a quarter faster on Zen 3.
  rows.streamed = rows.dtype == DType::float32 && rows_aligned(rows, cache_line) &&
                  rows.width * size_of(rows.dtype) % cache_line == 0 &&
                  output.bytes() >= cache_sizes().shared / 4;
  return rows;
}

int64_t CheckedBatch::cost(const Piece& piece) const {
  const int64_t width = tables_[piece.segment->table].width;
  const int64_t row_cost = width * static_cast<int64_t>(sizeof(float)) + cache_line / 2;
  return (id_count(piece) + piece.last - piece.first) * row_cost;
}

int64_t CheckedBatch::cost() const {
  int64_t total = 0;
  for (const Segment& segment : layout_.segments) total += cost(whole(segment));
  return total;
}

void CheckedBatch::cut(const Piece& piece, int64_t task_cost, std::vector<Piece>& pieces) const {
  Piece rest = piece;
  for (int64_t parts = divide_up(cost(piece), task_cost); parts > 1; --parts) {
    const int64_t share = cost(rest) / parts;
    const int64_t end = first_position(rest.first, rest.last, [&](int64_t bag) {
      return cost({rest.segment, rest.first, bag}) >= share;
    });
    if (end > rest.first) pieces.push_back({rest.segment, rest.first, end});
    rest.first = end;
  }
  if (rest.first < rest.last) pieces.push_back(rest);
}

std::vector<Piece> CheckedBatch::pieces(int workers) const {
  // Threads that wrote neighbouring features of the same samples would share cache lines, and
  // would both fault in, and clear, each fresh page of the output.
  const bool interleaved = pooling_ != Pooling::none && layout_.output_shape.rank() == 2;
  // But the update divides its work by table. If a worker's rows can stay in its cache until then,
  // and few of the output's lines are shared, it is faster to divide the lookup in the same way.
  const int64_t total = cost();
  constexpr int64_t least_run = 8 * cache_line;
  const bool by_table = interleaved && total <= cache_sizes().second * 2 * workers &&
                        layout_.output_shape[1] * size_of(DType::float32) >= workers * least_run;
  constexpr int64_t least_samples = 32;
  const int64_t stripes =
      interleaved && !by_table
          ? std::clamp<int64_t>(layout_.output_shape[0] / least_samples, 1, workers)
          : 1;
  const int64_t task_cost = task_cost_for(total, workers);
  std::vector<Piece> pieces;
  for (int64_t stripe = 0; stripe < stripes; ++stripe) {
    for (const Segment& segment : layout_.segments) {
      const Piece all = whole(segment);
      const int64_t count = all.last - all.first;
      cut({&segment, all.first + part_start(count, stripes, stripe),
           all.first + part_start(count, stripes, stripe + 1)},
          task_cost, pieces);
    }
  }
  return pieces;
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
