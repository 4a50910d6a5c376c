#pragma once

// The backward pass of jagged attention. It makes each tile's scores again instead of storing them.

#include <algorithm>
#include <optional>

#include "ops/attention/jagged_pass.h"

namespace opsmith::ops::attention {

/// The forward pass's results, which only a softmax needs, and the gradient of the first.
struct Attended {
  ConstView out, log_totals, gradient;
};

class JaggedBackward : JaggedPass {
 public:
  JaggedBackward(const Check& check, const Context& context, const JaggedBatch& batch,
                 const JaggedSequences& inputs, const Weighting& weighting, const Attended& given,
                 const JaggedGradients& gradients)
      : JaggedPass(check, context.isa(), &batch, inputs, weighting),
        given_(given),
        gradients_(gradients) {}

  void run(const Context& context) {
    const JaggedTasks work = batch_->backward_tasks(context);
    int64_t most_queries = 0;
    for (const JaggedTask& task : work.tasks)
      if (task.of_queries) most_queries = std::max(most_queries, task.queries.count());
    query_sums_ = take(most_queries * stride_);
    run_all(context, work,
            [&](const JaggedTask& task, std::byte* memory) { differentiate(task, memory); });
  }

 private:
  /// A block of keys, packed for the products that the task needs.
  struct PackedKeys {
    Panels transposed_keys, transposed_values, keys;
  };

  void differentiate(const JaggedTask& task, std::byte* memory) const {
    const float factor = weighting_.silu_factor.value_or(1);
    const Matrix query_sums{query_sums_.in(memory), stride_};
    const Matrix key_sums{key_sums_.in(memory), stride_};
    const Matrix value_sums{value_sums_.in(memory), value_stride_};
    if (task.of_queries) std::fill_n(query_sums.data, task.queries.count() * stride_, 0.0F);
    for (int64_t first_key = task.keys.first; first_key < task.keys.end; first_key += tile_keys) {
      const Range keys = block_from(first_key, tile_keys, task.keys);
      if (task.of_keys) {
        std::fill_n(key_sums.data, keys.count() * stride_, 0.0F);
        std::fill_n(value_sums.data, keys.count() * value_stride_, 0.0F);
      }
      std::optional<PackedKeys> packed;
      for (int64_t first = task.queries.first; first < task.queries.end; first += tile_queries) {
        if (!batch_->sees(*task.sequence, first, keys)) continue;
        if (!packed) packed = pack(task, keys, memory);
        add_tile(task, block_from(first, tile_queries, task.queries), keys, *packed, memory);
      }
      if (!task.of_keys) continue;
      write_scaled(key_sums, factor * weighting_.scale, of_keys(gradients_.key, task, keys));
      write_scaled(value_sums, factor, of_keys(gradients_.value, task, keys));
    }
    for (int64_t row = 0; task.of_queries && row < task.queries.count(); row += tile_keys) {
      write_scaled({query_sums.row(row), stride_}, factor * weighting_.scale,
                   of_queries(gradients_.query, task,
                              block_from(task.queries.first + row, tile_keys, task.queries)));
    }
  }

  PackedKeys pack(const JaggedTask& task, const Range& keys, std::byte* memory) const {
    const Block rows = of_keys(inputs_.key, task, keys);
    return {pack_panels(floats_, transposed(rows), transposed_keys_.in(memory)),
            pack_panels(floats_, transposed(of_keys(inputs_.value, task, keys)),
                        transposed_values_.in(memory)),
            task.of_queries ? pack_panels(floats_, rows, keys_.in(memory)) : Panels{}};
  }

  void add_tile(const JaggedTask& task, const Range& block, const Range& keys,
                const PackedKeys& packed, std::byte* memory) const {
    const JaggedTile tile(floats_, *task.sequence, block, keys);
    const Matrix queries = copied(of_queries(inputs_.query, task, block), queries_.in(memory));
    const Matrix gradient = copied(of_queries(given_.gradient, task, block), gradient_.in(memory));
    float* const weights = weights_.in(memory);
    float* const slopes = slopes_.in(memory);
    auto* const words = reinterpret_cast<uint32_t*>(words_.in(memory));
    tile.score(queries, packed.transposed_keys, weights);
    tile.score(gradient, packed.transposed_values, slopes);
    if (mask_.drops()) {
      draw_mask(task, block, keys, words);
      drop(tile, words, slopes);
    }
    const SeenScores scores{weights,     slopes,      scores_stride,   tile.queries(),
                            tile.keys(), tile.seen(), weighting_.scale};
    if (weighting_.silu_factor) {
      kernels_.silu_gradients(scores);
    } else {
      const int64_t heads = given_.log_totals.size(1);
      const int64_t first = task.sequence->queries.first + block.first;
      kernels_.softmax_gradients(
          scores,
          {copied(of_queries(given_.out, task, block), panels_.in(memory)).data, gradient.data,
           value_width_, given_.log_totals.as<float>() + first * heads + task.head, heads});
    }
    if (task.of_queries) {
      tile.add_to_queries(
          slopes, packed.keys,
          {query_sums_.in(memory) + (block.first - task.queries.first) * stride_, stride_});
    }
    if (!task.of_keys) return;
    if (mask_.drops()) drop(tile, words, weights);
    const auto panels_of = [&](const Matrix& rows) {
      return pack_panels(floats_,
                         {reinterpret_cast<std::byte*>(rows.data), tile.queries(), rows.stride,
                          4 * rows.stride, 4, DType::float32},
                         panels_.in(memory));
    };
    tile.add_to_keys(slopes, panels_of(queries), {key_sums_.in(memory), stride_},
                     transposed_.in(memory));
    tile.add_to_keys(weights, panels_of(gradient), {value_sums_.in(memory), value_stride_},
                     transposed_.in(memory));
  }

  /// For at most `tile_keys` rows.
  void write_scaled(const Matrix& sums, float factor, const Block& to) const {
    float factors[tile_keys];
    std::ranges::fill(factors, factor);
    write(sums, factors, to);
  }

  Attended given_;
  JaggedGradients gradients_;
  Floats transposed_keys_ = take(tile_keys * width_);
  Floats transposed_values_ = take(tile_keys * value_width_);
  Floats keys_ = take(tile_keys * stride_);
  Floats queries_ = take(tile_queries * width_);
  Floats gradient_ = take(tile_queries * value_width_);
  Floats panels_ = take(tile_queries * std::max(stride_, value_stride_));
  Floats weights_ = take(tile_queries * scores_stride);
  Floats slopes_ = take(tile_queries * scores_stride);  ///< The loss's, by each weight or score.
  Floats transposed_ = take(tile_keys * transposed_scores_stride);
  Floats key_sums_ = take(tile_keys * stride_);
  Floats value_sums_ = take(tile_keys * value_stride_);
  Floats words_ = take(mask_.drops() ? tile_queries * tile_keys : 0);
  Floats query_sums_{};
};

}  // namespace opsmith::ops::attention
