#include "ops/gemm/blocking.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/arithmetic.h"
#include "runtime/caches.h"

namespace opsmith::ops::gemm {
namespace {

// About 15 microseconds. With more tasks than workers, one that starts late is helped out.
constexpr int64_t least_task_cost = 1 << 19;
constexpr int64_t most_tasks_each = 8;
// A worker's packed left rows take at most about this much.
constexpr int64_t most_left_bytes = 8 << 20;

/// How many workers share one matrix of a batch, or one group.
int64_t workers_each(int workers, const Product& product) {
  const int64_t matrices = product.batch * product.groups;
  return matrices % workers == 0 || matrices >= 4 * int64_t{workers}
             ? 1
             : workers / std::gcd<int64_t>(workers, matrices);
}

}  // namespace

int64_t steps_for(const Microkernel& kernel, int64_t depth) {
  // Integer operands are padded to 8, so that a run has an even number of steps.
  return divide_up(kernel.words >= Words::halves ? round_up(depth, 8) : depth,
                   values_per_word(kernel.words));
}

int64_t cost_of(const Product& product) {
  // A core does about two multiply-adds of words in the time that it reads a byte, and finishing a
  // sum takes about as long as eight steps.
  const auto cost = [&](int64_t rows, int64_t depth) {
    return static_cast<double>(steps_for(*product.kernel, depth) + 8) *
           (static_cast<double>(rows) / 2 + 2);
  };
  double each = product.parts.empty() ? cost(product.rows, product.depth) : 0;
  for (const Part& part : product.parts) {
    int64_t depth = 0;
    for (const DepthRange& range : part.ranges) depth += range.count;
    each += cost(part.rows, depth);
  }
  const auto words = static_cast<double>(product.columns * word_bytes(product.kernel->words)) / 4;
  // Even the smallest product takes about a fifth of a microsecond.
  return static_cast<int64_t>(std::min(
      (each * words + 4096) * static_cast<double>(product.batch * product.groups), 0x1p40));
}

Blocking::Blocking(const Context& context, const Product& product, int64_t left_row_bytes,
                   bool gated)
    : batch_(product.batch),
      groups_(product.groups),
      first_column_(product.first_column),
      columns_(product.columns),
      panel_columns_(product.kernel->columns) {
  const int64_t cost = cost_of(product) * (gated ? 2 : 1);
  workers_ = workers_for(context, cost);
  if (product.parts.empty()) add_part(product, product.rows, {{DepthRange{0, product.depth}}}, {});
  for (const Part& part : product.parts) add_part(product, part.rows, part.ranges, part.out);

  const int64_t sharing = workers_each(workers_, product);
  const int64_t tasks_each =
      workers_ == 1 ? 1
                    : std::clamp<int64_t>(cost / workers_ / least_task_cost, 1, most_tasks_each);
  cut_rows(product, left_row_bytes, tasks_each);

  // Narrower blocks cost little, because a worker keeps its left rows from one to the next. They
  // are narrow enough that their sums stay in the second-level cache beside those rows.
  const int64_t panels = divide_up(columns_, panel_columns_);
  const int64_t panel_bytes = panel_columns_ * word_bytes(product.kernel->words) * (gated ? 2 : 1);
  const int64_t room = cache_sizes().second * (row_blocks_ == 1 ? 4 : 3) / 16;
  const int64_t widest =
      std::clamp<int64_t>(room / (most_rows_ * panel_bytes), 1, product.rows == 1 ? 64 : 16);
  const int64_t wanted = divide_up(workers_ * tasks_each, batch_ * groups_ * row_blocks_);
  column_blocks_ = std::max(divide_up(panels, widest), wanted);
  column_blocks_ =
      std::min(round_up(column_blocks_, sharing / std::gcd(sharing, row_blocks_)), panels);
  // A block that starts inside a panel reaches into one more.
  const bool aligned = first_column_ % panel_columns_ == 0 &&
                       (columns_ % panel_columns_ == 0 || (groups_ == 1 && !gated));
  most_panels_ = divide_up(panels, column_blocks_) + (aligned ? 0 : 1);
  tasks_ = std::min(blocks(), workers_ == 1 ? 1 : 4 * tasks_each * workers_);
}

// Stretches are of about equal length, since a short one would spend its time on loading sums.
void Blocking::add_part(const Product& product, int64_t rows, std::span<const DepthRange> ranges,
                        const RowMap& out) {
  const Microkernel& kernel = *product.kernel;
  const int64_t grain = std::max<int64_t>(16, steps_for(kernel, product.run));
  PartBlocks part{rows, out, std::ssize(stretches_)};
  int64_t left_first = 0;
  for (const DepthRange& range : ranges) {
    const int64_t first = steps_for(kernel, range.first), steps = steps_for(kernel, range.count);
    if (steps == 0) continue;
    const int64_t length =
        round_up(divide_up(steps, divide_up(steps, kernel.stretch_steps)), grain);
    for (int64_t done = 0; done < steps; done += length)
      stretches_.push_back({first + done, std::min(length, steps - done), left_first + done});
    most_steps_ = std::max(most_steps_, std::min(length, steps));
    left_first += steps;
  }
  // Rows with nothing to multiply still have sums to finish.
  if (left_first == 0) stretches_.push_back({0, 0, 0});
  part.stretches = std::ssize(stretches_) - part.first_stretch;
  parts_.push_back(part);
}

void Blocking::cut_rows(const Product& product, int64_t left_row_bytes, int64_t tasks_each) {
  const Microkernel& kernel = *product.kernel;
  const int64_t cache = cache_sizes().second;
  const int64_t word = word_bytes(kernel.words);
  const int64_t stretch_bytes = std::max<int64_t>(most_steps_, 1) * word;
  // Rows that fit in half of the second-level cache are one block, so panels are read once. More go
  // in smaller blocks, with room to prefetch: on Ice Lake those were a tenth faster.
  const int64_t fitting = std::min<int64_t>(cache / 2 / stretch_bytes, 256);
  int64_t height = product.rows <= fitting
                       ? fitting
                       : std::min(std::max<int64_t>(cache * 3 / 16 / stretch_bytes, 128), fitting);
  height = std::max(std::min(height, most_left_bytes / std::max<int64_t>(left_row_bytes, 1)),
                    kernel.rows);
  int64_t blocks = divide_up(product.rows, height);

  if (const int64_t sharing = workers_each(workers_, product); sharing > 1) {
    // Workers that share rows each pack them, and workers that share columns each prepare those
    // panels, at about half the cost. So each worker's piece is about twice as wide as it is high.
    const double shape = 2.0 * static_cast<double>(product.rows) / static_cast<double>(columns_);
    int64_t down =
        std::clamp<int64_t>(std::lround(std::sqrt(shape * static_cast<double>(sharing))),
                            divide_up(sharing, divide_up(columns_, panel_columns_)), sharing);
    while (sharing % down != 0) ++down;
    // A small right operand stays in the cache, so more tasks are better had from the rows, whose
    // outputs are then written whole. The next layer also finds them on the core that made them.
    const bool small = steps_for(kernel, product.depth) * word * columns_ <= cache / 4;
    if (small && product.rows >= 8 * kernel.rows * sharing) down = sharing;
    if (small && down == sharing)
      blocks = std::max(blocks, std::min(sharing * tasks_each, product.rows / (16 * kernel.rows)));
    blocks = round_up(blocks, down);
  }
  if (product.few_rows) blocks = 1;

  row_grain_ = blocks <= workers_ ? 2 : kernel.rows;
  for (PartBlocks& part : parts_) {
    const int64_t grains = divide_up(part.rows, row_grain_);
    part.first_block = row_blocks_;
    part.blocks = std::min(divide_up(part.rows, divide_up(product.rows, blocks)), grains);
    if (parts_.size() == 1) part.blocks = std::min(blocks, grains);
    row_blocks_ += part.blocks;
    most_rows_ =
        std::max(most_rows_, std::min(divide_up(grains, part.blocks) * row_grain_, part.rows));
  }
}

OutputBlock Blocking::block(int64_t number) const {
  const auto take = [&](int64_t count) {
    return count == 1 ? 0 : std::exchange(number, number / count) % count;
  };
  const int64_t across = take(column_blocks_), group = take(groups_), down = take(row_blocks_);
  const auto part = std::ranges::upper_bound(parts_, down, {}, &PartBlocks::first_block) - 1;
  const auto row = [&](int64_t block) {
    return std::min(
        part_start(divide_up(part->rows, row_grain_), part->blocks, block - part->first_block) *
            row_grain_,
        part->rows);
  };
  const auto column = [&](int64_t block) {
    return first_column_ + group * columns_ +
           std::min(part_start(divide_up(columns_, panel_columns_), column_blocks_, block) *
                        panel_columns_,
                    columns_);
  };
  return {{number, group, part - parts_.begin(), row(down), row(down + 1) - row(down)},
          column(across),
          column(across + 1)};
}

}  // namespace opsmith::ops::gemm
