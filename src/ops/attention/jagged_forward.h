#pragma once

// The forward pass of jagged attention, with a softmax or with HSTU's SiLU.

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/attention/jagged_pass.h"

namespace opsmith::ops::attention {

class JaggedForward : JaggedPass {
 public:
  JaggedForward(const Check& check, Isa isa, const JaggedBatch* batch,
                const JaggedSequences& inputs, const Weighting& weighting, const View& out,
                const View& log_totals)
      : JaggedPass(check, isa, batch, inputs, weighting), out_(out), log_totals_(log_totals) {}

  void run(const Context& context) const {
    run_all(context, batch_->forward_tasks(context),
            [&](const JaggedTask& task, std::byte* memory) { attend(task, memory); });
  }

  using JaggedPass::scratch_bytes;

  void attend(const JaggedTask& task, std::byte* memory) const {
    const int64_t rows = task.queries.count();
    const Matrix queries =
        copied(of_queries(inputs_.query, task, task.queries), queries_.in(memory));
    const Matrix sums{sums_.in(memory), value_stride_};
    std::fill_n(sums.data, rows * sums.stride, 0.0F);
    // Starting from a finite score keeps infinities from cancelling.
    Running running;
    std::fill_n(running.largest, rows, std::numeric_limits<float>::lowest());
    std::fill_n(running.totals, rows, 0.0F);
    float* scores = scores_.in(memory);
    for (int64_t first_key = task.keys.first; first_key < task.keys.end; first_key += tile_keys) {
      const Range keys = block_from(first_key, tile_keys, task.keys);
      Panels key_panels{}, value_panels{};
      for (int64_t row = 0; row < rows; row += tile_queries) {
        const Range block = block_from(task.queries.first + row, tile_queries, task.queries);
        if (!batch_->sees(*task.sequence, block.first, keys)) continue;
        if (key_panels.data == nullptr) {
          key_panels =
              pack_panels(floats_, transposed(of_keys(inputs_.key, task, keys)), keys_.in(memory));
          value_panels =
              pack_panels(floats_, of_keys(inputs_.value, task, keys), values_.in(memory));
        }
        const JaggedTile tile(floats_, *task.sequence, block, keys);
        const Matrix own_sums{sums.row(row), sums.stride};
        tile.score({queries.row(row), queries.stride}, key_panels, scores);
        if (weighting_.silu_factor) {
          kernels_.silu_weights({scores, nullptr, scores_stride, tile.queries(), tile.keys(),
                                 tile.seen(), weighting_.scale});
        } else {
          const bool causal = task.sequence->visibility.causal();
          weigh(tile, causal ? block.first + 1 - first_key : tile_keys, scores,
                running.largest + row, running.totals + row, first_key > 0 ? &own_sums : nullptr);
        }
        if (mask_.drops()) {
          auto* words = reinterpret_cast<uint32_t*>(words_.in(memory));
          draw_mask(task, block, keys, words);
          drop(tile, words, scores);
        }
        tile.add_to_queries(scores, value_panels, own_sums);
      }
    }
    finish(task, running, sums);
  }

 private:
  /// What a softmax knows of each query's scores so far.
  struct Running {
    float largest[most_forward_queries];
    float totals[most_forward_queries];
  };

  /// Takes a softmax through one more tile, and shrinks the earlier sums if its scores are larger.
  void weigh(const JaggedTile& tile, int64_t first_seen, float* scores, float* largest,
             float* totals, const Matrix* sums) const {
    float shrinkage[tile_queries];
    kernels_.weigh_scores({.scores = scores,
                           .stride = scores_stride,
                           .rows = tile.queries(),
                           .keys = tile.keys(),
                           .first_seen = first_seen,
                           .scale = weighting_.scale,
                           .largest = largest,
                           .totals = totals,
                           .shrinkage = shrinkage});
    if (sums == nullptr) return;
    write(*sums, shrinkage,
          {reinterpret_cast<std::byte*>(sums->data), tile.queries(), value_width_, 4 * sums->stride,
           4, DType::float32});
  }

  void finish(const JaggedTask& task, const Running& running, const Matrix& sums) const {
    float factors[most_forward_queries];
    for (int64_t r = 0; r < task.queries.count(); ++r) {
      factors[r] = weighting_.silu_factor ? *weighting_.silu_factor : 1 / running.totals[r];
      if (!log_totals_.present()) continue;
      const int64_t query = task.sequence->queries.first + task.queries.first + r;
      log_totals_.as<float>()[query * log_totals_.size(1) + task.head] =
          running.largest[r] + std::log(running.totals[r]);
    }
    write(sums, factors, of_queries(out_, task, task.queries));
  }

  View out_, log_totals_;
  Floats queries_ = take(most_forward_queries * width_);
  Floats keys_ = take(tile_keys * width_);
  Floats values_ = take(tile_keys * value_stride_);
  Floats scores_ = take(tile_queries * scores_stride);
  Floats sums_ = take(most_forward_queries * value_stride_);
  Floats words_ = take(mask_.drops() ? tile_queries * tile_keys : 0);
};

}  // namespace opsmith::ops::attention
