// Attention over whole sequences, on the microkernel of the matrix products.
//
// A task takes a block of one head's queries through the keys, a block at a time. It keeps each
// query's largest score so far, and shrinks the query's sums when that grows, so the scores of only
// one pair of blocks exist at once. A worker packs a key head's keys and values as panels, and
// keeps them for its next tasks.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "kernels/attention/kernels.h"
#include "ops/attention/panels.h"
#include "ops/common/planned_copies.h"
#include "ops/elementwise/operands.h"
#include "ops/gemm/tiles.h"
#include "opsmith/attention.h"

namespace opsmith {
namespace ops::attention {
namespace {

// Rounding depends on these two, so they are constants. The first is a multiple of every
// microkernel's rows, and the second of its columns.
constexpr int64_t queries_together = 48;
constexpr int64_t keys_together = 256;

/// The mask is broadcast to the scores' shape. Only the rows of `out` must be contiguous.
struct AttentionArrays {
  Array query, key, value, mask, out;
};

class TiledAttention {
 public:
  TiledAttention(const Context& context, const AttentionArrays& arrays, float scale,
                 const AttentionOptions& options)
      : kernels_(attention_kernels(context.isa())),
        floats_(float_kernels(context.isa())),
        kernel_(floats_.float32),
        arrays_(arrays),
        scale_(scale),
        causal_(options.causal),
        keeps_nans_(options.keeps_nans),
        heads_(arrays.query.size(1)),
        group_(heads_ / arrays.key.size(1)),
        queries_(arrays.query.size(2)),
        keys_(arrays.key.size(2)),
        width_(arrays.key.size(3)),
        value_width_(arrays.value.size(3)),
        blocks_(divide_up(queries_, queries_together)),
        panel_bytes_(4 * kernel_.columns),
        // A line more, so that rows do not all fall into a few sets of the cache.
        scores_stride_(round_up(std::min(keys_, keys_together), kernel_.columns) + 16),
        sums_stride_(round_up(value_width_, kernel_.columns)) {
    const int64_t all_heads = arrays.query.size(0) * heads_;
    workers = workers_for(
        context, static_cast<int64_t>(std::min(
                     0x1p40, static_cast<double>(all_heads * (queries_ + 8)) *
                                 static_cast<double>(keys_ * (width_ + value_width_ + 32)) / 2)));
    // Where heads are plenty, a task takes a whole one, so that no two workers pack the same.
    blocks_each_ = all_heads >= 4 * int64_t{workers} ? blocks_ : 1;
    tasks = all_heads * blocks_ / blocks_each_;
    scratch.take(sizeof(int64_t));
    const int64_t rows = std::min(queries_, queries_together);
    keys_at_ = scratch.take(divide_up(keys_, kernel_.columns) * width_ * panel_bytes_);
    values_at_ = scratch.take(4 * keys_ * sums_stride_);
    queries_at_ = scratch.take(4 * rows * width_);
    scores_at_ = scratch.take(4 * rows * scores_stride_);
    sums_at_ = scratch.take(4 * rows * sums_stride_);
    mask_at_ = scratch.take(arrays.mask.present() ? 4 * rows * keys_together : 0);
  }

  void run(const Task& task) const {
    const int64_t first_block = task.number * blocks_each_, number = first_block / blocks_;
    auto& packed = *reinterpret_cast<int64_t*>(task.scratch);
    if (task.first) packed = -1;
    if (std::exchange(packed, number / group_) != number / group_)
      pack(task, number / heads_, number % heads_ / group_);
    for (int64_t block = first_block; block < first_block + blocks_each_; ++block) {
      const int64_t first = block % blocks_ * queries_together;
      attend(task, {number / heads_, number % heads_, first,
                    std::min(queries_together, queries_ - first)});
    }
  }

  int workers = 1;
  int64_t tasks = 0;
  ScratchLayout scratch;

 private:
  /// Some rows of one head.
  struct Span {
    int64_t batch, head, first, count;
  };

  static Block rows_of(const Frame& frame, const Array& array, const Span& span) {
    return {frame.at(array.place +
                     (span.batch * array.byte_stride(0) + span.head * array.byte_stride(1) +
                      span.first * array.byte_stride(2))),
            span.count,
            array.size(3),
            array.byte_stride(2),
            array.byte_stride(3),
            array.dtype()};
  }
  static Block columns_of(Block block, int64_t first, int64_t most) {
    block.data += first * block.column_stride;
    block.columns = std::min(most, block.columns - first);
    return block;
  }

  void pack(const Task& task, int64_t batch, int64_t head) const {
    const Span all{batch, head, 0, keys_};
    pack_panels(floats_, transposed(rows_of(task.frame, arrays_.key, all)),
                reinterpret_cast<float*>(task.scratch + keys_at_));
    pack_panels(floats_, rows_of(task.frame, arrays_.value, all),
                reinterpret_cast<float*>(task.scratch + values_at_));
  }

  /// Leaves out the last keys of a block if no query may see them, as with padding.
  static int64_t keys_in_use(const Block& mask) {
    int64_t used = 0;
    for (int64_t r = 0; r < (mask.row_stride == 0 ? 1 : mask.rows); ++r) {
      const std::byte* row = mask.data + r * mask.row_stride;
      int64_t end = mask.columns;
      while (end > used && row[(end - 1) * mask.column_stride] == std::byte{0}) --end;
      used = end;
    }
    return used;
  }

  /// Most models pass a mask even where it has nothing to hide.
  static bool hides_nothing(const Block& mask, int64_t keys) {
    if (mask.column_stride != 0 && mask.column_stride != 1) return false;
    if (mask.column_stride == 1 && mask.row_stride == keys)
      return std::memchr(mask.data, 0, mask.rows * keys) == nullptr;
    for (int64_t r = 0; r < (mask.row_stride == 0 ? 1 : mask.rows); ++r) {
      if (std::memchr(mask.data + r * mask.row_stride, 0, mask.column_stride == 0 ? 1 : keys))
        return false;
    }
    return true;
  }

  void bind_mask(const Task& task, const Span& queries, int64_t first, ScoreBlock& block) const {
    if (!arrays_.mask.present()) return;
    const Block mask = columns_of(rows_of(task.frame, arrays_.mask, queries), first, block.keys);
    block.mask_is_bool = mask.dtype == DType::boolean;
    if (block.mask_is_bool && !keeps_nans_) block.keys = keys_in_use(mask);
    if (block.mask_is_bool && hides_nothing(mask, block.keys)) return;
    block.mask = mask.data;
    block.mask_stride = mask.row_stride;
    if (mask.column_stride == (block.mask_is_bool ? 1 : 4) && size_of(mask.dtype) != 2) return;
    std::byte* copy = task.scratch + mask_at_;
    block.mask = copy;
    block.mask_stride = 4 * keys_together;
    if (!block.mask_is_bool) return floats_.copy_block(mask, copy, block.mask_stride, mask.columns);
    for (int64_t r = 0; r < mask.rows; ++r) {
      for (int64_t c = 0; c < block.keys; ++c)
        copy[r * block.mask_stride + c] = mask.data[r * mask.row_stride + c * mask.column_stride];
    }
  }

  /// Multiplies `tiles.left` by `columns` of panels that lie `panel_stride` bytes apart.
  void multiply(Tiles tiles, int64_t columns, int64_t panel_stride, bool adds) const {
    for (int64_t first = 0; first < columns; first += kernel_.columns) {
      tiles.earlier = adds ? tiles.sums : nullptr;
      tiles.earlier_stride = tiles.sums_stride;
      gemm::multiply_tiles(
          kernel_, tiles, divide_up(std::min(kernel_.columns, columns - first), kernel_.lanes), {});
      tiles.right += panel_stride;
      tiles.sums += panel_bytes_;
    }
  }

  void attend(const Task& task, const Span& queries) const {
    std::byte* const memory = task.scratch;
    floats_.copy_block(rows_of(task.frame, arrays_.query, queries), memory + queries_at_,
                       4 * width_, width_);
    // Starting from a finite score keeps infinities from cancelling in a row that sees nothing.
    float largest[queries_together], totals[queries_together] = {}, factors[queries_together];
    std::ranges::fill(largest, std::numeric_limits<float>::lowest());
    auto* sums = reinterpret_cast<float*>(memory + sums_at_);
    bool begun = false;
    const int64_t end = causal_ ? std::min(keys_, queries.first + queries.count) : keys_;
    for (int64_t first = 0; first < end; first += keys_together) {
      ScoreBlock block{.scores = reinterpret_cast<float*>(memory + scores_at_),
                       .stride = scores_stride_,
                       .rows = queries.count,
                       .keys = std::min(keys_together, end - first),
                       .first_seen = causal_ ? queries.first + 1 - first : keys_together,
                       .scale = scale_,
                       .largest = largest,
                       .totals = totals,
                       .shrinkage = factors};
      bind_mask(task, queries, first, block);
      if (block.keys == 0) continue;
      Tiles tiles{};
      tiles.rows = queries.count;
      tiles.left = memory + queries_at_;
      tiles.left_stride = 4 * width_;
      tiles.right = memory + keys_at_ + 4 * first * width_;
      tiles.steps = width_;
      tiles.sums = memory + scores_at_;
      tiles.sums_stride = 4 * scores_stride_;
      multiply(tiles, block.keys, width_ * panel_bytes_, false);
      kernels_.weigh_scores(block);
      if (begun) {
        kernels_.scale_rows(
            sums, sums_stride_, factors,
            {memory + sums_at_, queries.count, value_width_, 4 * sums_stride_, DType::float32});
      }
      tiles.left = memory + scores_at_;
      tiles.left_stride = 4 * scores_stride_;
      tiles.right = memory + values_at_ + first * panel_bytes_;
      tiles.steps = block.keys;
      tiles.sums = memory + sums_at_;
      tiles.sums_stride = 4 * sums_stride_;
      multiply(tiles, value_width_, keys_ * panel_bytes_, std::exchange(begun, true));
    }
    const float if_all_hidden =
        keeps_nans_ && keys_ > 0 ? std::numeric_limits<float>::quiet_NaN() : 0;
    if (!begun) std::fill_n(sums, queries.count * sums_stride_, 0.0F);
    for (int64_t r = 0; r < queries.count; ++r)
      factors[r] = totals[r] == 0 ? if_all_hidden : 1 / totals[r];
    const Block out = rows_of(task.frame, arrays_.out, queries);
    kernels_.scale_rows(
        sums, sums_stride_, factors,
        {const_cast<std::byte*>(out.data), out.rows, out.columns, out.row_stride, out.dtype});
  }

  const AttentionKernels& kernels_;
  const FloatKernels& floats_;
  const Microkernel& kernel_;
  AttentionArrays arrays_;
  float scale_;
  bool causal_;
  bool keeps_nans_;
  int64_t heads_, group_, queries_, keys_, width_, value_width_, blocks_, blocks_each_;
  int64_t panel_bytes_;
  int64_t scores_stride_, sums_stride_;  ///< In floats.
  int64_t keys_at_, values_at_, queries_at_, scores_at_, sums_at_, mask_at_;
};

void add_tiled_attention(Planner& planner, const ConstView& query, const ConstView& key,
                         const ConstView& value, const View& out, const AttentionOptions& options) {
  const Check check = planner.check();
  using Named = std::pair<std::string_view, ConstView>;
  for (const auto& [name, view] :
       {Named{"query", query}, {"key", key}, {"value", value}, {"out", out}}) {
    check.kernel_float(name, view);
    check.rank(name, view, 4);
  }
  const int64_t batch = query.size(0), heads = query.size(1), key_heads = key.size(1);
  check.shape("key", key, {batch, key_heads, key.size(2), query.size(3)});
  check.shape("value", value, {batch, key_heads, key.size(2), value.size(3)});
  check.shape("out", out, {batch, heads, query.size(2), value.size(3)});
  check.that(key_heads == 0 ? heads == 0 : heads % key_heads == 0,
             "{} query heads cannot share {} key heads", heads, key_heads);
  check.writable("out", out);
  ConstView mask;
  if (options.mask.present()) {
    const DType dtype = options.mask.dtype();
    check.that(dtype == DType::boolean || is_kernel_float(dtype),
               "mask must be bool, float32, float16 or bfloat16, got {}", dtype);
    mask = elementwise::broadcast(check, "mask", options.mask,
                                  {batch, heads, query.size(2), key.size(2)});
  }
  if (out.elements() == 0) return;

  AttentionArrays arrays{
      planner.input(query), planner.input(key), planner.input(value), planner.input(mask), {}};
  const PlannedOutput output(planner, planner.output(out), 3);
  arrays.out = Array(output.place, output);
  const auto width = static_cast<double>(std::max<int64_t>(query.size(3), 1));
  const auto& phase = planner.keep(std::make_shared<const TiledAttention>(
      planner.context(), arrays, options.scale.value_or(static_cast<float>(1 / std::sqrt(width))),
      options));
  planner.add_phase(phase.workers, phase.tasks, phase.scratch.bytes(),
                    [&phase](const Task& task) { phase.run(task); });
  output.commit(planner);
}

}  // namespace
}  // namespace ops::attention

void attention(const Context& context, ConstView query, ConstView key, ConstView value, View out,
               const AttentionOptions& options) {
  run_once(context, "attention", [&](Planner& planner) {
    ops::attention::add_tiled_attention(planner, query, key, value, out, options);
  });
}

Plan plan_attention(const Context& context, ConstView query, ConstView key, ConstView value,
                    View out, const AttentionOptions& options) {
  return plan_of(context, "attention", [&](Planner& planner) {
    ops::attention::add_tiled_attention(planner, query, key, value, out, options);
  });
}

}  // namespace opsmith
