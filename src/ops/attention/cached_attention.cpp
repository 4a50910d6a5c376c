// A query attends to its keys in parts that start at multiples of `part_tokens`, and the parts'
// results are merged in order. So its bits depend neither on who took which part, nor on how its
// sequence was cut into chunks.

#include "ops/attention/cached_attention.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>

#include "runtime/planner.h"

namespace opsmith::ops::attention {
namespace {

// A task takes about this many queries of a prompt over the same keys, whose scores then fill a
// first-level cache.
constexpr int64_t prompt_queries = 24;

class CachedAttention {
 public:
  CachedAttention(Planner& planner, const CacheBatch& batch, const CacheLayer& layer,
                  const ConstView& query, const ConstView& key, const ConstView& value,
                  const ConstView& out, const CachedAttentionOptions& options)
      : kernels_(attention_kernels(planner.isa())),
        batch_(batch),
        layer_(layer),
        options_(options),
        query_(planner.input(query)),
        key_(planner.input(key)),
        value_(planner.input(value)),
        out_(planner.output(out)),
        group_(query.size(1) / layer.heads),
        tile_tokens_(std::max<int64_t>(prompt_queries / group_, 1)),
        result_size_(layer.value_width + 2),
        workers_(planner.context().threads()),
        tasks_(workers_ == 1 ? 1 : workers_ * (query.size(0) > 16 ? 8 : 1)) {
    const int64_t rows = tile_tokens_ * group_;
    queries_at_ = scratch_.take(4 * rows * layer.key_width);
    seen_at_ = scratch_.take(rows * int64_t{sizeof(KeyRange)});
    scores_at_ = scratch_.take(4 * rows * part_tokens);
    results_at_ = scratch_.take(4 * rows * result_size_);
    totals_at_ = scratch_.take(4 * rows * result_size_);
  }

  void add_phases(Planner& planner) const {
    const int64_t tokens = query_.size(0);
    if (tokens > 1) {
      planner.add_ranges(tokens, 32 * layer_.heads * (layer_.key_width + layer_.value_width), 0,
                         [this](const Task& task, int64_t first, int64_t end) {
                           write_prompts(task.frame, first, end);
                         });
    }
    planner.add_phase(workers_, tasks_, scratch_.bytes(),
                      [this](const Task& task) { attend(task); });
  }

 private:
  static float* row_of(const Frame& frame, const Array& array, int64_t token, int64_t head) {
    return frame.at<float>(array.place +
                           (token * array.byte_stride(0) + head * array.byte_stride(1)));
  }

  CachedHead head_of(const SequenceChunk& chunk, int64_t head) const {
    return {batch_.memory + layer_.offset + head * layer_.head_bytes(),
            batch_.block_bytes,
            chunk.blocks,
            layer_.dtype,
            layer_.key_width,
            layer_.value_width,
            block_tokens * layer_.key_width * size_of(layer_.dtype),
            layer_.scales_at()};
  }

  KeyRange seen_from(int64_t position) const {
    return {options_.window > 0 ? std::max<int64_t>(position + 1 - options_.window, 0) : 0,
            position + 1};
  }

  void write(const Frame& frame, const SequenceChunk& chunk, int64_t head, int64_t first,
             int64_t end) const {
    const CachedHead cached = head_of(chunk, head);
    for (int64_t row = first; row < end; ++row) {
      kernels_.cache_token(cached, chunk.position + row - chunk.first_row,
                           row_of(frame, key_, row, head), row_of(frame, value_, row, head));
    }
  }

  /// Single tokens are left to the worker that reads their block, which saves moving its lines.
  void write_prompts(const Frame& frame, int64_t first, int64_t end) const {
    for (const SequenceChunk& chunk : batch_.chunks) {
      for (int64_t head = 0; chunk.count > 1 && head < layer_.heads; ++head) {
        write(frame, chunk, head, std::max(first, chunk.first_row),
              std::min(end, chunk.first_row + chunk.count));
      }
    }
  }

  /// How many items of work a head has: tiles of a prompt's tokens, or parts of one token's keys.
  int64_t items_of(const SequenceChunk& chunk) const {
    if (chunk.count > 1) return divide_up(chunk.count, tile_tokens_);
    return chunk.position / part_tokens - seen_from(chunk.position).first / part_tokens + 1;
  }

  /// Roughly the keys that an item reads, times its tokens.
  int64_t cost_of(const SequenceChunk& chunk, int64_t item) const {
    constexpr int64_t overhead = block_tokens;
    if (chunk.count == 1)
      return overhead + (item + 1 < items_of(chunk) ? part_tokens : chunk.position % part_tokens);
    const int64_t tokens = std::min(tile_tokens_, chunk.count - item * tile_tokens_);
    const KeyRange seen = seen_from(chunk.position + item * tile_tokens_ + tokens / 2);
    return (overhead + seen.end - seen.first) * tokens;
  }

  /// A task takes the items whose middles lie in its share of the whole cost.
  void attend(const Task& task) const {
    const auto cost_of_head = [&](const SequenceChunk& chunk) {
      int64_t cost = 0;
      for (int64_t item = 0, items = items_of(chunk); item < items; ++item)
        cost += cost_of(chunk, item);
      return cost;
    };
    int64_t total = 0, reached = 0;
    for (const SequenceChunk& chunk : batch_.chunks) total += layer_.heads * cost_of_head(chunk);
    const int64_t begin = part_start(total, tasks_, task.number);
    const int64_t end = part_start(total, tasks_, task.number + 1);
    for (const SequenceChunk& chunk : batch_.chunks) {
      const int64_t each = cost_of_head(chunk), items = items_of(chunk);
      for (int64_t head = 0; head < layer_.heads && reached < end; ++head) {
        if (reached + each <= begin) {
          reached += each;
          continue;
        }
        for (int64_t item = 0; item < items; ++item) {
          const int64_t cost = cost_of(chunk, item), middle = reached + cost / 2;
          reached += cost;
          if (middle < begin || middle >= end) continue;
          chunk.count > 1 ? attend_for_tile(task, chunk, head, item * tile_tokens_)
                          : attend_for_token(task, chunk, head, item);
        }
      }
    }
  }

  /// Lists the queries of some tokens that share a head of the cache.
  PartOfHead gather(const Task& task, const SequenceChunk& chunk, int64_t head, int64_t first,
                    int64_t tokens) const {
    auto* queries = reinterpret_cast<float*>(task.scratch + queries_at_);
    auto* seen = reinterpret_cast<KeyRange*>(task.scratch + seen_at_);
    for (int64_t token = first, row = 0; token < first + tokens; ++token) {
      for (int64_t member = 0; member < group_; ++member, ++row) {
        const float* query =
            row_of(task.frame, query_, chunk.first_row + token, head * group_ + member);
        kernels_.mix_rows(query, options_.scale, query, 0, layer_.key_width,
                          queries + row * layer_.key_width);
        seen[row] = seen_from(chunk.position + token);
      }
    }
    return {.head = head_of(chunk, head),
            .first_key = seen[0].first / part_tokens * part_tokens,
            .queries = queries,
            .seen = seen,
            .rows = tokens * group_,
            .soft_cap = options_.soft_cap,
            .scores = reinterpret_cast<float*>(task.scratch + scores_at_),
            .results = reinterpret_cast<float*>(task.scratch + totals_at_),
            .then = nullptr};
  }

  void run_part(PartOfHead& part) const {
    const int64_t next = part.first_key + part_tokens;
    part.then = next < part.seen[part.rows - 1].end
                    ? part.head.block_of(next)
                    : part.head.block_of(part.seen[0].first) + layer_.head_bytes();
    kernels_.attend_to_part(part);
  }

  void merge(const float* part, float* total) const {
    const int64_t width = layer_.value_width;
    const float rise = part[width] - total[width];
    const float older = rise > 0 ? std::exp(-rise) : 1, newer = rise > 0 ? 1 : std::exp(rise);
    kernels_.mix_rows(total, older, part, newer, width, total);
    total[width] = std::max(total[width], part[width]);
    total[width + 1] = total[width + 1] * older + part[width + 1] * newer;
  }

  void finish(const Frame& frame, const float* totals, int64_t token, int64_t head) const {
    const int64_t width = layer_.value_width;
    for (int64_t member = 0; member < group_; ++member, totals += result_size_) {
      kernels_.mix_rows(totals, 1 / totals[width + 1], totals, 0, width,
                        row_of(frame, out_, token, head * group_ + member));
    }
  }

  void attend_for_tile(const Task& task, const SequenceChunk& chunk, int64_t head,
                       int64_t first) const {
    const int64_t tokens = std::min(tile_tokens_, chunk.count - first);
    PartOfHead part = gather(task, chunk, head, first, tokens);
    float* const totals = part.results;
    run_part(part);
    part.results = reinterpret_cast<float*>(task.scratch + results_at_);
    while ((part.first_key += part_tokens) < part.seen[part.rows - 1].end) {
      run_part(part);
      for (int64_t row = 0; row < part.rows; ++row)
        merge(part.results + row * result_size_, totals + row * result_size_);
    }
    for (int64_t token = 0; token < tokens; ++token)
      finish(task.frame, totals + token * group_ * result_size_, chunk.first_row + first + token,
             head);
  }

  /// The worker that finishes a head's last part merges them all, which saves a phase.
  void attend_for_token(const Task& task, const SequenceChunk& chunk, int64_t head,
                        int64_t number) const {
    const int64_t parts = items_of(chunk), size = group_ * result_size_;
    if (number + 1 == parts) write(task.frame, chunk, head, chunk.first_row, chunk.first_row + 1);
    PartOfHead part = gather(task, chunk, head, 0, 1);
    float* const totals = parts == 1 ? part.results : chunk.results + head * parts * size;
    part.first_key += number * part_tokens;
    part.results = totals + number * size;
    run_part(part);
    if (parts > 1) {
      const std::atomic_ref finished(chunk.finished_parts[head]);
      if (finished.fetch_add(1, std::memory_order_acq_rel) + 1 < parts) return;
      finished.store(0, std::memory_order_relaxed);
    }
    for (int64_t row = group_; row < parts * group_; ++row)
      merge(totals + row * result_size_, totals + row % group_ * result_size_);
    finish(task.frame, totals, chunk.first_row, head);
  }

  const AttentionKernels& kernels_;
  const CacheBatch& batch_;
  CacheLayer layer_;
  CachedAttentionOptions options_;
  Array query_, key_, value_, out_;
  int64_t group_;  ///< Query heads to a head of the cache.
  int64_t tile_tokens_;
  int64_t result_size_;
  int workers_;
  int64_t tasks_;
  ScratchLayout scratch_;
  int64_t queries_at_, seen_at_, scores_at_, results_at_, totals_at_;
};

}  // namespace

int64_t CacheLayer::scales_at() const {
  return round_up(block_tokens * (key_width + value_width) * size_of(dtype), cache_line);
}

int64_t CacheLayer::head_bytes() const {
  return scales_at() + (dtype == DType::int8 ? 8 * block_tokens : 0);
}

Plan plan_cached_attention(const Context& context, const CacheBatch& batch, const CacheLayer& layer,
                           ConstView query, ConstView key, ConstView value, ConstView out,
                           const CachedAttentionOptions& options) {
  return plan_of(context, "cached_attention", [&](Planner& planner) {
    planner
        .keep(std::make_shared<const CachedAttention>(planner, batch, layer, query, key, value, out,
                                                      options))
        .add_phases(planner);
  });
}

}  // namespace opsmith::ops::attention
