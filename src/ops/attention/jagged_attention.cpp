// Both passes of jagged attention. A task packs one block of keys at a time, and takes its blocks
// of queries over it. The backward pass makes each tile's scores again instead of storing them.

#include "opsmith/jagged_attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "ops/attention/jagged_tile.h"
#include "ops/common/contiguous.h"
#include "ops/common/float_operands.h"
#include "ops/common/planned_copies.h"
#include "ops/random/dropout.h"
#include "runtime/scratch.h"
#include "runtime/scratch_layout.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace ops::attention {
namespace {

/// How scores become weights.
struct Weighting {
  float scale;
  /// For HSTU, whose weights are the SiLU of the scores times this. Otherwise they are a softmax.
  std::optional<float> silu_factor{};
  Dropout dropout{};
};

/// What the two passes share: the inputs, and the steps of a tile.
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

Dims shape_of_out(const JaggedSequences& inputs) {
  return {inputs.query.size(0), inputs.query.size(1), inputs.value.size(2)};
}

void check_gradients(const Check& check, const JaggedSequences& inputs, const ConstView& gradient,
                     const JaggedGradients& gradients) {
  check_floats(check, "gradient", gradient, shape_of_out(inputs));
  check_float_output(check, "the gradient of q", gradients.query, inputs.query.shape());
  check_float_output(check, "the gradient of k", gradients.key, inputs.key.shape());
  check_float_output(check, "the gradient of v", gradients.value, inputs.value.shape());
}

void check_log_totals(const Check& check, const JaggedSequences& inputs, const ConstView& view) {
  check.output("log_totals", view, DType::float32, {inputs.query.size(0), inputs.query.size(1)});
}

HstuOptions rule_of(const JaggedAttentionOptions& options) {
  return {.max_seq_len = INT64_MAX, .alpha = 0, .causal = options.causal};
}

Weighting weighting_of(const JaggedSequences& inputs, const JaggedAttentionOptions& options) {
  const auto width = static_cast<double>(std::max<int64_t>(inputs.query.size(2), 1));
  return {options.scale.value_or(static_cast<float>(1 / std::sqrt(width))), {}, options.dropout};
}

Weighting weighting_of(const HstuOptions& options) {
  return {options.alpha, static_cast<float>(1 / static_cast<double>(options.max_seq_len))};
}

/// What the first phase of a plan leaves in the workspace. Its lists lie there too, so it owns
/// nothing, and is never destroyed.
struct DividedBatch {
  std::pmr::monotonic_buffer_resource memory;
  std::optional<JaggedBatch> batch{};
  TaskList tasks{&memory};
};

// The tasks depend on the offsets, so a plan has as many as there can be, and some do nothing.
void add_forward(Planner& planner, const JaggedSequences& given, const View& result,
                 const HstuOptions& rule, const Weighting& weighting) {
  const Check check = planner.check();
  const bool may_be_cached = weighting.silu_factor.has_value();
  check_float_output(check, "out", result, shape_of_out(given));
  const Array query = planner.input(given.query), key = planner.input(given.key);
  const Array value = planner.input(given.value);
  const Array offsets = contiguous_input(planner, planner.input(given.offsets));
  const Array targets = contiguous_input(planner, planner.input(rule.num_targets));
  const Array out = planner.output(result);
  const auto inputs_in = [=](const Frame& frame) {
    return JaggedSequences{frame.view(query), frame.view(key), frame.view(value),
                           frame.view(offsets)};
  };
  const ForwardBounds bounds(planner.context(), given);
  const Place divided = planner.reserve(sizeof(DividedBatch));
  const Place lists = planner.reserve(bounds.bytes);
  const Isa isa = planner.isa();
  planner.add_phase(1, 1, 0, [=, serial = SerialContext(isa)](const Task& task) {
    auto* own = new (task.frame.at(divided))
        DividedBatch{{task.frame.at(lists), static_cast<size_t>(bounds.bytes),
                      std::pmr::null_memory_resource()}};
    HstuOptions own_rule = rule;
    own_rule.num_targets = task.frame.view(targets);
    own->tasks =
        own->batch
            .emplace(check, serial, inputs_in(task.frame), own_rule, may_be_cached, &own->memory)
            .forward_tasks_of_a_head(bounds.workers);
  });
  const int64_t each = divide_up(bounds.tasks, bounds.workers), heads = query.size(1);
  planner.add_phase(
      bounds.workers, each * bounds.workers,
      JaggedForward(check, isa, nullptr, given, weighting, {}, {}).scratch_bytes(),
      [=](const Task& task) {
        const auto& [memory, batch, tasks] = *task.frame.at<const DividedBatch>(divided);
        // The tasks are dealt out in turn, so that each worker's share ends with short ones.
        const int64_t number = task.number % each * bounds.workers + task.number / each;
        if (!batch || number >= std::ssize(tasks) * heads) return;
        JaggedTask own = tasks[number / heads];
        own.head = number % heads;
        JaggedForward(check, isa, &*batch, inputs_in(task.frame), weighting, task.frame.view(out),
                      {})
            .attend(own, task.scratch);
      });
}

}  // namespace
}  // namespace ops::attention

Plan plan_jagged_attention(const Context& context, const JaggedSequences& sequences, View out,
                           const JaggedAttentionOptions& options) {
  using namespace ops::attention;
  return plan_of(context, "jagged_attention", [&](Planner& planner) {
    check_jagged_shapes(planner.check(), sequences, rule_of(options), false);
    add_forward(planner, sequences, out, rule_of(options), weighting_of(sequences, options));
  });
}

Plan plan_hstu_attention(const Context& context, const JaggedSequences& sequences, View out,
                         const HstuOptions& options) {
  using namespace ops::attention;
  return plan_of(context, "hstu_attention", [&](Planner& planner) {
    check_jagged_shapes(planner.check(), sequences, options, true);
    add_forward(planner, sequences, out, options, weighting_of(options));
  });
}

void jagged_attention(const Context& context, const JaggedSequences& sequences, View out,
                      View log_totals, const JaggedAttentionOptions& options) {
  using namespace ops::attention;
  const Check check("jagged_attention");
  const JaggedBatch batch(check, context, sequences, rule_of(options), false);
  check_float_output(check, "out", out, shape_of_out(sequences));
  if (log_totals.present()) check_log_totals(check, sequences, log_totals);
  JaggedForward(check, context.isa(), &batch, sequences, weighting_of(sequences, options), out,
                log_totals)
      .run(context);
}

void jagged_attention_backward(const Context& context, const JaggedSequences& sequences,
                               ConstView out, ConstView log_totals, ConstView gradient,
                               const JaggedGradients& gradients,
                               const JaggedAttentionOptions& options) {
  using namespace ops::attention;
  const Check check("jagged_attention_backward");
  const JaggedBatch batch(check, context, sequences, rule_of(options), false);
  check_floats(check, "out", out, shape_of_out(sequences));
  const Contiguous totals(context, log_totals);
  check_log_totals(check, sequences, totals);
  check_gradients(check, sequences, gradient, gradients);
  JaggedBackward(check, context, batch, sequences, weighting_of(sequences, options),
                 {out, totals, gradient}, gradients)
      .run(context);
}

void hstu_attention(const Context& context, const JaggedSequences& sequences, View out,
                    const HstuOptions& options) {
  using namespace ops::attention;
  const Check check("hstu_attention");
  const JaggedBatch batch(check, context, sequences, options, true);
  check_float_output(check, "out", out, shape_of_out(sequences));
  JaggedForward(check, context.isa(), &batch, sequences, weighting_of(options), out, {})
      .run(context);
}

void hstu_attention_backward(const Context& context, const JaggedSequences& sequences,
                             ConstView gradient, const JaggedGradients& gradients,
                             const HstuOptions& options) {
  using namespace ops::attention;
  const Check check("hstu_attention_backward");
  const JaggedBatch batch(check, context, sequences, options, true);
  check_gradients(check, sequences, gradient, gradients);
  JaggedBackward(check, context, batch, sequences, weighting_of(options), {{}, {}, gradient},
                 gradients)
      .run(context);
}

}  // namespace opsmith
