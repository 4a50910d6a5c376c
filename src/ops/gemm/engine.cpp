#include "ops/gemm/engine.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"
#include "base/prefetch.h"
#include "ops/gemm/blocking.h"
#include "ops/gemm/kept_right.h"
#include "ops/gemm/tiles.h"

namespace opsmith::ops::gemm {
namespace {

// Panels that are kept for several blocks of rows are made about this many bytes at a time.
constexpr int64_t kept_bytes_wanted = 8 << 20;

/// The start of a worker's scratch memory: which left rows it has packed, and where they are.
struct PackedLeft {
  LeftBlock block;
  LeftRows rows;
};

/// One phase of a product, with all that its tasks share.
struct ProductPhase {
  ProductPhase(const Context& context, const Product& given,
               std::shared_ptr<const Left> left_operand, std::shared_ptr<const Right> right_operand,
               std::shared_ptr<const Epilogue> steps, int64_t origin)
      : kernel(*given.kernel),
        columns(given.columns),
        output_origin(origin),
        run_steps(steps_for(kernel, given.run)),
        few_rows(given.few_rows || given.own_tiles),
        sums_columns(given.sums_columns),
        left(std::move(left_operand)),
        right(std::move(right_operand)),
        epilogue(std::move(steps)),
        blocking(context, given, left->bytes(64) / 64, epilogue->gated()) {
    const int64_t panel_bytes = kernel.columns * word_bytes(kernel.words);
    // A line more, so that a panel's sums do not all fall into a few sets of the cache.
    sums_stride = round_up(blocking.most_panels() * panel_bytes, cache_line) + cache_line;
    // The row after a block's sums is for the sums of its columns.
    half_bytes = (blocking.most_rows() + 1) * sums_stride;
    scratch.take(sizeof(PackedLeft));
    ones_at = scratch.take(sums_columns ? 4 * blocking.most_steps() : 0);
    panel_at = scratch.take(
        few_rows ? 0 : 2 * round_up(blocking.most_steps(), 8) * panel_bytes + cache_line);
    sums_at = scratch.take(half_bytes * (epilogue->gated() ? 2 : 1));
    left_at = scratch.take(left->bytes(blocking.most_rows()));
  }

  const Microkernel& kernel;
  int64_t columns;
  int64_t output_origin;  ///< The right operand's column that is the output's first.
  int64_t run_steps;
  bool few_rows;
  bool sums_columns;
  std::shared_ptr<const Left> left;
  std::shared_ptr<const Right> right;
  std::shared_ptr<const Epilogue> epilogue;
  Blocking blocking;
  int64_t sums_stride = 0, half_bytes = 0;
  int64_t ones_at = 0, panel_at = 0, sums_at = 0, left_at = 0;
  ScratchLayout scratch;
};

/// Multiplies a block's left rows by some columns of the right operand.
class BlockProduct {
 public:
  BlockProduct(const ProductPhase& phase, const Task& task, const LeftBlock& block,
               const LeftRows& left, int64_t first_column, int64_t end_column, std::byte* sums)
      : phase_(phase),
        kernel_(phase.kernel),
        frame_(task.frame),
        scratch_(task.scratch),
        block_(block),
        left_(left),
        stretches_(phase.blocking.stretches(block.part)),
        word_(word_bytes(kernel_.words)),
        first_(first_column),
        end_(end_column),
        grain_(phase.few_rows || kernel_.by_vectors == nullptr ? kernel_.columns : kernel_.lanes),
        start_(first_column / grain_ * grain_),
        sums_(sums) {}

  /// Takes as many columns as it can through the epilogue, or through its head, while they are in
  /// registers. It returns the first of the other columns, whose sums it has left in memory.
  int64_t multiply() {
    if (phase_.few_rows) {
      phase_.right->multiply_rows(frame_, block_.batch, left_, start_ / kernel_.columns,
                                  sums_from(start_));
      return first_;
    }
    const Epilogue& epilogue = *phase_.epilogue;
    const RowMap& map = phase_.blocking.row_map(block_.part);
    finished_end_ = first_;
    if (start_ == first_ && map.run == INT64_MAX &&
        (epilogue.stores_as_is() || epilogue.fused() || epilogue.has_head())) {
      // A last panel is finished in registers only if all the vectors that it needs are whole.
      finished_end_ =
          end_ % grain_ == 0 ? end_ : std::max(end_ / kernel_.columns * kernel_.columns, first_);
      if (epilogue.stores_as_is()) {
        out_ = epilogue.output(frame_, position(first_));
      } else if (epilogue.fused()) {
        fused_ = epilogue.bind_fused(frame_, position(first_), summaries(0, first_));
      } else {
        fused_ =
            epilogue.bind_head(frame_, position(first_), summaries(0, first_), sums_from(first_));
      }
    }
    for (const Stretch& stretch : stretches_) {
      for (int64_t panel = start_ / kernel_.columns; panel * kernel_.columns < end_; ++panel)
        multiply_panel(panel, stretch);
    }
    return finished_end_;
  }

  /// Takes the columns that `multiply` left through the head too.
  void apply_head_from(int64_t column) const {
    if (column < end_)
      phase_.epilogue->apply_head(frame_, position(column), sums_from(column),
                                  summaries(0, column));
  }

  /// Where a column lies in the output, if the block's rows are consecutive there.
  OutputPosition position(int64_t column) const {
    return {block_.batch, block_.first_row, 1, column - phase_.output_origin};
  }

  Rows sums_from(int64_t column) const {
    return {sums_ + (column - start_) * word_, block_.rows, end_ - column, phase_.sums_stride,
            phase_.epilogue->sums()};
  }

  OperandSummaries summaries(int64_t row, int64_t column) const {
    const auto from_row = [&](auto* array) { return array == nullptr ? nullptr : array + row; };
    const std::byte* known = phase_.right->column_sums();
    return {from_row(left_.summaries.left_zero_points), from_row(left_.summaries.left_totals),
            from_row(left_.summaries.left_scales),
            phase_.sums_columns ? sums_from(column).at(block_.rows)
            : known == nullptr  ? nullptr
                                : known + 4 * column};
  }

 private:
  /// The memory that the next call of `prepare` will read.
  Region region_after(int64_t panel, const Stretch& stretch) const {
    const Stretch* next = &stretch;
    if (++panel * kernel_.columns >= end_) {
      // After the last stretch comes, most likely, the next block of columns.
      const bool last = next == &stretches_.back();
      if (last && end_ >= phase_.output_origin + phase_.columns) return {};
      next = last ? &stretches_.front() : next + 1;
      if (!last) panel = start_ / kernel_.columns;
    }
    return phase_.right->upcoming(frame_, {block_.batch, panel, next->first, next->steps});
  }

  void multiply_panel(int64_t panel, const Stretch& stretch) const {
    const int64_t column = std::max(panel * kernel_.columns, start_);
    const int64_t end = std::min((panel + 1) * kernel_.columns, end_);
    const bool last = &stretch == &stretches_.back();
    Tiles tiles{};
    tiles.left = left_.data + stretch.left_first * word_;
    tiles.left_stride = left_.stride;
    tiles.rows = block_.rows;
    tiles.right = scratch_ + phase_.panel_at;
    tiles.steps = stretch.steps;
    tiles.sums = sums_from(column).data;
    tiles.earlier = &stretch == &stretches_.front() ? nullptr : tiles.sums;
    tiles.sums_stride = tiles.earlier_stride = phase_.sums_stride;
    tiles.run_steps = phase_.run_steps;
    if (left_.run_totals != nullptr) {
      tiles.totals = left_.run_totals + stretch.left_first / tiles.run_steps;
      tiles.totals_stride = left_.run_totals_stride;
    }
    Region next{};
    if (stretch.steps > 0) {
      phase_.right->prepare(frame_, {block_.batch, panel, stretch.first, stretch.steps}, tiles,
                            scratch_ + phase_.panel_at);
      tiles.right += (column - panel * kernel_.columns) * word_;
      next = region_after(panel, stretch);
    }
    // Each panel prefetches another row of each tile's next stretch.
    if (!last) tiles.left_ahead = panel % kernel_.rows * left_.stride + stretch.steps * word_;
    const int64_t vectors = divide_up(end - column, kernel_.lanes);
    if (phase_.sums_columns) sum_columns(tiles, vectors);
    if (last && column >= first_ && column < finished_end_) {
      if (out_.data != nullptr) {
        tiles.sums = out_.data + (column - first_) * word_;
        tiles.sums_stride = out_.stride;
      } else {
        tiles.epilogue = &fused_;
        tiles.column = column - first_;
      }
    }
    multiply_tiles(kernel_, tiles, vectors, next);
  }

  void sum_columns(Tiles tiles, int64_t vectors) const {
    const int64_t past_rows = block_.rows * phase_.sums_stride;
    tiles.left = scratch_ + phase_.ones_at;
    tiles.rows = 1;
    tiles.sums += past_rows;
    if (tiles.earlier != nullptr) tiles.earlier += past_rows;
    multiply_tiles(kernel_, tiles, vectors, {});
  }

  const ProductPhase& phase_;
  const Microkernel& kernel_;
  const Frame& frame_;
  std::byte* scratch_;
  const LeftBlock& block_;
  const LeftRows& left_;
  std::span<const Stretch> stretches_;
  int64_t word_;
  int64_t first_, end_;
  /// A microkernel starts at a multiple of `grain_` columns, so sums from `start_` on are made.
  int64_t grain_, start_;
  std::byte* sums_;
  int64_t finished_end_ = 0;
  Rows out_{};
  FusedEpilogue fused_;
};

void run_block(const ProductPhase& phase, const Task& task, const OutputBlock& block,
               const LeftRows& left) {
  const Epilogue& epilogue = *phase.epilogue;
  std::byte* const memory = task.scratch + phase.sums_at;
  const std::byte* other_half = nullptr;
  if (epilogue.gated()) {
    const int64_t first = block.first_column + phase.columns;
    BlockProduct other(phase, task, block.left, left, first, block.end_column + phase.columns,
                       memory + phase.half_bytes);
    other.apply_head_from(other.multiply());
    epilogue.apply_until_gate(task.frame, other.position(first), other.sums_from(first),
                              other.summaries(0, first));
    other_half = other.sums_from(first).data;
  }

  const int64_t first = block.first_column;
  BlockProduct product(phase, task, block.left, left, first, block.end_column, memory);
  const int64_t column = product.multiply();
  if (column > first && !epilogue.stores_as_is() && !epilogue.fused()) {
    product.apply_head_from(column);
    return epilogue.apply_tail(task.frame, product.position(first), product.sums_from(first),
                               product.summaries(0, first), other_half);
  }
  if (column == block.end_column) return;
  const RowMap& map = phase.blocking.row_map(block.left.part);
  Rows sums = product.sums_from(column);
  for (int64_t done = 0; done < block.left.rows;
       done += sums.count, sums.data = sums.at(sums.count)) {
    const int64_t row = block.left.first_row + done, run = row / map.run, within = row % map.run;
    sums.count = std::min(block.left.rows - done, map.run - within);
    const int64_t out_row = map.first + within * map.step + run % map.runs * map.run_step +
                            run / map.runs * map.image_step;
    epilogue.finish(task.frame, {block.left.batch, out_row, map.step, column - phase.output_origin},
                    sums, product.summaries(done, column), other_half);
  }
}

void run_task(const ProductPhase& phase, const Task& task) {
  auto& packed = *reinterpret_cast<PackedLeft*>(task.scratch);
  if (task.first) {
    packed.block.rows = 0;
    if (phase.sums_columns) {
      std::fill_n(reinterpret_cast<uint32_t*>(task.scratch + phase.ones_at),
                  phase.blocking.most_steps(),
                  phase.kernel.words == Words::halves ? 0x00010001 : 0x01010101);
    }
  }
  const Blocking& blocking = phase.blocking;
  const int64_t end = part_start(blocking.blocks(), blocking.tasks(), task.number + 1);
  for (int64_t number = part_start(blocking.blocks(), blocking.tasks(), task.number); number < end;
       ++number) {
    const OutputBlock block = blocking.block(number);
    if (block.left != packed.block)
      packed = {block.left, phase.left->pack(task.frame, block.left, task.scratch + phase.left_at)};
    run_block(phase, task, block, packed.rows);
  }
}

void add_phase(Planner& planner, std::shared_ptr<const ProductPhase> phase) {
  const ProductPhase& kept = planner.keep(std::move(phase));
  planner.add_phase(kept.blocking.workers(), kept.blocking.tasks(), kept.scratch.bytes(),
                    [&kept](const Task& task) { run_task(kept, task); });
}

}  // namespace

void add_product(Planner& planner, const Product& product, std::shared_ptr<const Left> left,
                 std::shared_ptr<const Right> right, Epilogue epilogue) {
  if (product.rows == 0 || product.columns == 0 || product.batch == 0) return;
  const auto steps = std::make_shared<const Epilogue>(std::move(epilogue));
  const auto phase_of = [&](const Product& piece, const std::shared_ptr<const Right>& panels) {
    return std::make_shared<const ProductPhase>(planner.context(), piece, left, panels, steps,
                                                product.first_column);
  };
  auto whole = phase_of(product, right);

  // A right operand that is slow to prepare is prepared once for all the blocks of rows, in slabs.
  const Microkernel& kernel = *product.kernel;
  const int64_t panel_bytes =
      steps_for(kernel, product.depth) * kernel.columns * word_bytes(kernel.words);
  if (!right->worth_keeping() || whole->blocking.row_blocks() <= 2 || product.rows <= 128 ||
      product.batch > 1 || steps->gated() || panel_bytes == 0 ||
      4 * panel_bytes > kept_bytes_wanted)
    return add_phase(planner, std::move(whole));
  const int64_t panels = divide_up(product.columns, kernel.columns);
  const int64_t slab_panels = divide_up(panels, divide_up(panels * panel_bytes, kept_bytes_wanted));
  const Place memory = planner.reserve(slab_panels * panel_bytes);
  for (int64_t panel = 0; panel < panels; panel += slab_panels) {
    Product slab = product;
    slab.first_column = panel * kernel.columns;
    slab.columns = std::min(slab_panels * kernel.columns, product.columns - slab.first_column);
    add_phase(planner, phase_of(slab, keep_panels(planner, slab, right, memory)));
  }
}

}  // namespace opsmith::ops::gemm
