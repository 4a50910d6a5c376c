#include "ops/embedding/batch_view.h"

#include <algorithm>
#include <cstring>

#include "base/prefetch.h"
#include "base/search.h"
#include "runtime/caches.h"
#include "runtime/tasks.h"

namespace opsmith::ops::embedding {

int64_t BatchShape::row_cost(const Segment& segment) const {
  return tables[segment.table].width * static_cast<int64_t>(sizeof(float)) + cache_line / 2;
}

BatchDivision BatchShape::divide(const Context& context, int64_t cost) const {
  const int workers = workers_for(context, cost);
  // Threads that wrote neighbouring features of the same samples would share cache lines, and
  // would both fault in, and clear, each fresh page of the output.
  const bool interleaved = pooling != Pooling::none && layout.output_shape.rank() == 2;
  // But the update divides its work by table. If a worker's rows can stay in its cache until then,
  // and few of the output's lines are shared, it is faster to divide the lookup in the same way.
  constexpr int64_t least_run = 8 * cache_line;
  const bool by_table = interleaved && cost <= cache_sizes().second * 2 * workers &&
                        layout.output_shape[1] * size_of(DType::float32) >= workers * least_run;
  constexpr int64_t least_samples = 32;
  const int64_t stripes =
      interleaved && !by_table
          ? std::clamp<int64_t>(layout.output_shape[0] / least_samples, 1, workers)
          : 1;
  return {workers, stripes,
          round_up(std::max<int64_t>(divide_up(cost, task_cost_for(cost, workers)), 1), stripes)};
}

Piece BatchView::whole(const Segment& segment) const {
  const int64_t last_bag = segment.first_bag + segment.bags;
  if (shape_->pooling == Pooling::none)
    return {&segment, offsets_[segment.first_bag], offsets_[last_bag]};
  return {&segment, segment.first_bag, last_bag};
}

Bags BatchView::bags(const Piece& piece) const {
  return {.ids = ids_,
          .offsets = shape_->pooling == Pooling::none ? IndexArray{} : offsets_,
          .scales = sample_weights_,
          .mean = shape_->pooling == Pooling::mean,
          .first = piece.first,
          .last = piece.last};
}

int64_t BatchView::id_count(const Piece& piece) const {
  const Bags range = bags(piece);
  return range.start(piece.last) - range.start(piece.first);
}

void BatchView::zero_unused_rows(const View& out) const {
  if (shape_->pooling != Pooling::none) return;
  const Rows rows = rows_of(out);
  for (int64_t i = 0; i < first_id(); ++i)
    std::memset(rows.at(i), 0, rows.width * size_of(rows.dtype));
}

Rows BatchView::output_rows(const Piece& piece, const ConstView& output) const {
  const Segment& segment = *piece.segment;
  Rows rows = segment_rows(shape_->tables, segment, output);
  rows.data =
      rows.at(shape_->pooling == Pooling::none ? piece.first : piece.first - segment.first_bag);
  rows.count = piece.last - piece.first;
  // An output that would not stay cached beside the rows that pass through is better not read
  // before it is written. That made one-hot lookups a quarter faster on Zen 3.
  rows.streamed = rows.dtype == DType::float32 && rows_aligned(rows, cache_line) &&
                  rows.width * size_of(rows.dtype) % cache_line == 0 &&
                  output.bytes() >= cache_sizes().shared / 4;
  return rows;
}

int64_t BatchView::cost(const Piece& piece) const {
  return (id_count(piece) + piece.last - piece.first) * shape_->row_cost(*piece.segment);
}

int64_t BatchView::cost() const {
  int64_t total = 0;
  for (const Segment& segment : layout().segments) total += cost(whole(segment));
  return total;
}

int64_t BatchView::bag_at_cost(const Piece& piece, int64_t wanted) const {
  return first_position(piece.first, piece.last, [&](int64_t bag) {
    return cost({piece.segment, piece.first, bag}) >= wanted;
  });
}

void BatchView::for_each_piece(const BatchDivision& division, int64_t task,
                               FunctionRef<void(const Piece&)> body) const {
  const int64_t tasks = division.tasks / division.stripes, stripe = task / tasks;
  const auto in_stripe = [&](const Segment& segment) {
    const Piece all = whole(segment);
    if (division.stripes == 1) return all;
    return Piece{&segment, all.first + part_start(all.last - all.first, division.stripes, stripe),
                 all.first + part_start(all.last - all.first, division.stripes, stripe + 1)};
  };
  // The task's share is from `begin` up to `end` in the stripe's cost, less that of earlier
  // segments.
  int64_t begin = 0, end = INT64_MAX;
  if (tasks > 1) {
    int64_t total = 0;
    for (const Segment& segment : layout().segments) total += cost(in_stripe(segment));
    begin = part_start(total, tasks, task % tasks);
    end = part_start(total, tasks, task % tasks + 1);
  }
  for (auto segment = layout().segments.begin(); segment != layout().segments.end() && end > 0;
       ++segment) {
    const Piece all = in_stripe(*segment);
    const int64_t own = cost(all);
    if (begin < own) {
      const Piece piece{all.segment, begin <= 0 ? all.first : bag_at_cost(all, begin),
                        end >= own ? all.last : bag_at_cost(all, end)};
      if (piece.first < piece.last) body(piece);
    }
    begin -= own;
    end -= own;
  }
}

void BatchView::for_each_piece(const Context& context, const BatchDivision& division,
                               FunctionRef<void(const Piece&, int)> body) const {
  run_tasks(context, division.workers, division.tasks, [&](int64_t task, int worker) {
    for_each_piece(division, task, [&](const Piece& piece) { body(piece, worker); });
  });
}

}  // namespace opsmith::ops::embedding
