#pragma once

// What both passes of jagged attention share. A task packs one block of keys at a time, and takes
// its blocks of queries over it.

#include <algorithm>
#include <optional>

#include "ops/attention/jagged_tile.h"
#include "ops/random/dropout.h"
#include "runtime/scratch.h"
#include "runtime/scratch_layout.h"
#include "runtime/tasks.h"

namespace opsmith::ops::attention {

/// How scores become weights.
struct Weighting {
  float scale;
  /// For HSTU, whose weights are the SiLU of the scores times this. Otherwise they are a softmax.
  std::optional<float> silu_factor{};
  Dropout dropout{};
};

/// The inputs of a pass, its scratch memory, and the steps of a tile.
class JaggedPass {
 protected:
  /// Without a batch, it only says how much scratch memory it takes.
  JaggedPass(const Check& check, Isa isa, const JaggedBatch* batch, const JaggedSequences& inputs,
             const Weighting& weighting)
      : kernels_(attention_kernels(isa)),
        floats_(float_kernels(isa)),
        batch_(batch),
        inputs_(inputs),
        weighting_(weighting),
        mask_(check, isa, "dropout_p", weighting.dropout.probability),
        width_(inputs.key.size(2)),
        value_width_(inputs.value.size(2)),
        stride_(round_up(width_, floats_.float32.columns)),
        value_stride_(round_up(value_width_, floats_.float32.columns)) {}

  /// A place in each worker's scratch memory.
  struct Floats {
    int64_t offset;
    float* in(std::byte* memory) const { return reinterpret_cast<float*>(memory + offset); }
  };
  Floats take(int64_t count) { return {layout_.take(4 * count)}; }

  int64_t scratch_bytes() const { return layout_.bytes(); }

  void run_all(const Context& context, const JaggedTasks& work,
               FunctionRef<void(const JaggedTask&, std::byte*)> run) const {
    Scratch scratch(work.workers * layout_.bytes());
    auto* memory = scratch.take<std::byte>(work.workers * layout_.bytes());
    run_tasks(context, work.workers, std::ssize(work.tasks), [&](int64_t task, int worker) {
      run(work.tasks[task], memory + worker * layout_.bytes());
    });
  }

  /// `rows` count from `origin`, which is where their sequence starts in the array.
  static Block rows_of(const ConstView& array, const Range& origin, const Range& rows,
                       int64_t head) {
    const int64_t offset =
        (origin.first + rows.first) * array.byte_stride(0) + head * array.byte_stride(1);
    return {array.as<std::byte>() + (array.size(2) == 0 ? 0 : offset),
            rows.count(),
            array.size(2),
            array.byte_stride(0),
            array.byte_stride(2),
            array.dtype()};
  }
  static Block of_queries(const ConstView& array, const JaggedTask& task, const Range& rows) {
    return rows_of(array, task.sequence->queries, rows, task.head);
  }
  static Block of_keys(const ConstView& array, const JaggedTask& task, const Range& rows) {
    return rows_of(array, task.sequence->keys, rows, task.head);
  }
  static Range block_from(int64_t first, int64_t most, const Range& all) {
    return {first, std::min(first + most, all.end)};
  }

  Matrix copied(const Block& block, float* to) const {
    floats_.copy_block(block, reinterpret_cast<std::byte*>(to), 4 * block.columns, block.columns);
    return {to, block.columns};
  }

  void write(const Matrix& sums, const float* factors, const Block& to) const {
    kernels_.scale_rows(
        sums.data, sums.stride, factors,
        {const_cast<std::byte*>(to.data), to.rows, to.columns, to.row_stride, to.dtype});
  }

  /// Each head of each sequence has a subsequence, in which each tile has a place.
  void draw_mask(const JaggedTask& task, const Range& queries, const Range& keys,
                 uint32_t* words) const {
    const Sequence& sequence = *task.sequence;
    const int64_t earlier = keys.first * round_up(sequence.queries.count(), tile_queries);
    mask_.draw({weighting_.dropout.seed,
                static_cast<uint64_t>(sequence.queries.first * inputs_.query.size(1) + task.head),
                static_cast<uint64_t>(earlier + queries.first * tile_keys)},
               queries.count() * tile_keys, words);
  }
  void drop(const JaggedTile& tile, const uint32_t* words, float* scores) const {
    for (int64_t r = 0; r < tile.queries(); ++r, words += tile_keys, scores += scores_stride)
      mask_.apply(words, scores, DType::float32, tile.seen()[r].end, scores);
  }

  const AttentionKernels& kernels_;
  const FloatKernels& floats_;
  const JaggedBatch* batch_;
  const JaggedSequences& inputs_;
  Weighting weighting_;
  random::DropoutMask mask_;
  int64_t width_, value_width_;
  int64_t stride_, value_stride_;  ///< The widths, in whole panels.

 private:
  ScratchLayout layout_;
};

}  // namespace opsmith::ops::attention
