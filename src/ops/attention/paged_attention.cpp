// Attention of one token for each sequence. A sequence is attended to in parts, whose results are
// then merged. Parts depend on the lengths, so each run lists them in its first phase.

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "base/overlap.h"
#include "base/search.h"
#include "kernels/attention/kernels.h"
#include "kernels/formats/kernels.h"
#include "ops/attention/caches.h"
#include "ops/common/contiguous.h"
#include "ops/common/planned_copies.h"
#include "opsmith/kv_cache.h"

namespace opsmith {
namespace ops::attention {
namespace {

// A run of all heads is in the caches when its turn comes, so it must not be long.
constexpr int64_t run_tokens = 16;
constexpr int64_t tasks_each = 8;

struct AttentionViews {
  ConstView query, key_cache, value_cache, block_tables, lengths, out;
};

struct Part {
  int64_t sequence;
  int64_t first;
  int64_t count;
};

/// Heads [first, first + count) of the cache.
struct Heads {
  int64_t first;
  int64_t count;
};

class Attention {
 public:
  Attention(Planner& planner, const AttentionViews& given, float scale, int64_t most_tokens)
      : check_(planner.check()),
        kernels_(attention_kernels(planner.isa())),
        convert_(format_kernels(planner.isa()).convert),
        query_(contiguous_input(planner, planner.input(given.query), 1)),
        keys_(planner.input(given.key_cache)),
        values_(planner.input(given.value_cache)),
        tables_(contiguous_input(planner, planner.input(given.block_tables))),
        lengths_(contiguous_input(planner, planner.input(given.lengths))),
        out_(planner.output(given.out)),
        scale_(scale),
        most_tokens_(most_tokens),
        sequences_(query_.size(0)),
        heads_(query_.size(1)),
        sums_size_(heads_ * values_.size(3)),
        result_size_(round_up(sums_size_ + 2 * heads_, 16)),
        most_parts_(std::min(most_tokens, most_tokens / part_tokens + sequences_)),
        first_parts_(planner.reserve(8 * (sequences_ + 1))),
        results_(planner.reserve(4 * most_parts_ * result_size_)) {
    const int64_t token_cost =
        (keys_.size(3) + values_.size(3)) * (keys_.size(2) * size_of(keys_.dtype()) + heads_ / 2);
    workers_ = workers_for(planner.context(), most_tokens * token_cost);
    tasks_ = workers_ == 1 ? 1 : std::min(tasks_each * workers_, most_parts_ * keys_.size(2));
    // With as many tasks each, a worker finds its share among its own when there are few parts.
    if (tasks_ > workers_) tasks_ -= tasks_ % workers_;
  }

  void add_phases(Planner& planner) const {
    planner.add_phase(1, 1, 0, [this](const Task& task) { list_parts(task.frame); });
    if (out_.elements() == 0) return;
    planner.add_phase(workers_, tasks_, 4 * heads_ * (part_tokens + keys_.size(3)),
                      [this](const Task& task) { attend(task); });
    planner.add_ranges(sequences_ * heads_,
                       4 * values_.size(3) * (most_parts_ / sequences_ + 1) + 256,
                       4 * values_.size(3), [this](const Task& task, int64_t first, int64_t last) {
                         for (int64_t row = first; row < last; ++row) merge(task, row);
                       });
  }

 private:
  void list_parts(const Frame& frame) const {
    const int64_t block_size = keys_.size(1);
    auto* first_parts = frame.at<int64_t>(first_parts_);
    int64_t tokens = first_parts[0] = 0;
    for (int64_t s = 0; s < sequences_; ++s) {
      const int64_t length = indices_of(frame, lengths_)[s];
      check_.that(length >= 0 && length <= tables_.size(1) * block_size,
                  "lengths[{}] is {}, but a row of block_tables holds from 0 to {} tokens", s,
                  length, tables_.size(1) * block_size);
      for (int64_t i = 0; i * block_size < length; ++i) {
        check_.that(below(block_at(frame, s, i), keys_.size(0)),
                    "block_tables[{}, {}] is {}, but there are {} blocks", s, i,
                    block_at(frame, s, i), keys_.size(0));
      }
      first_parts[s + 1] = first_parts[s] + divide_up(length, part_tokens);
      tokens += length;
    }
    check_.that(tokens <= most_tokens_,
                "the lengths add up to {}, but the plan is for at most {} tokens", tokens,
                most_tokens_);
  }

  int64_t block_at(const Frame& frame, int64_t sequence, int64_t i) const {
    return indices_of(frame, tables_)[sequence * tables_.size(1) + i];
  }

  Part part_at(const Frame& frame, int64_t number) const {
    const auto* first_parts = frame.at<int64_t>(first_parts_);
    const int64_t sequence =
        first_position(0, sequences_, [&](int64_t s) { return first_parts[s + 1] > number; });
    const int64_t first = (number - first_parts[sequence]) * part_tokens;
    return {sequence, first, std::min(part_tokens, indices_of(frame, lengths_)[sequence] - first)};
  }

  const std::byte* address(const Frame& frame, const Array& cache, int64_t sequence, int64_t token,
                           int64_t head) const {
    return frame.at(cache.place +
                    (block_at(frame, sequence, token / cache.size(1)) * cache.byte_stride(0) +
                     token % cache.size(1) * cache.byte_stride(1) + head * cache.byte_stride(2)));
  }

  CachedTokens tokens_of(const Frame& frame, const Array& cache, const Part& part, Heads heads,
                         const std::byte* then, TokenRun* runs) const {
    int64_t count = 0;
    const int64_t end = part.first + part.count;
    for (int64_t token = part.first; token < end; token += runs[count++].count) {
      runs[count] = {address(frame, cache, part.sequence, token, heads.first),
                     std::min({run_tokens, end - token, cache.size(1) - token % cache.size(1)})};
    }
    runs[count] = {then, 0};
    return {runs,
            count,
            cache.byte_stride(1),
            cache.byte_stride(2),
            heads.count,
            heads_ / cache.size(2),
            cache.size(3),
            cache.dtype()};
  }

  /// A task takes an even share of all the parts' heads. With many parts that is nearly whole
  /// parts, whose heads lie together in memory. With few, the workers share each part by head.
  void attend(const Task& task) const {
    const int64_t parts = task.frame.at<int64_t>(first_parts_)[sequences_],
                  cache_heads = keys_.size(2);
    const int64_t grain = parts >= 2 * int64_t{workers_} ? cache_heads : 1;
    const int64_t shares = grain == 1 ? std::min<int64_t>(workers_, tasks_) : tasks_;
    const auto start = [&](int64_t number) {
      return part_start(parts * cache_heads / grain, shares, number * shares / tasks_) * grain;
    };
    for (int64_t next = start(task.number), end = start(task.number + 1); next < end;) {
      const int64_t number = next / cache_heads;
      const Heads heads{next % cache_heads, std::min(cache_heads - next % cache_heads, end - next)};
      attend_to_part(task, number, std::min(number + 1, parts - 1), heads);
      next += heads.count;
    }
  }

  /// A part's result is each query head's weighted values, then its greatest score, then its total
  /// weight.
  void attend_to_part(const Task& task, int64_t number, int64_t next_number, Heads heads) const {
    const Frame& frame = task.frame;
    const Part part = part_at(frame, number), next = part_at(frame, next_number);
    const int64_t group = heads_ / keys_.size(2), first = heads.first * group,
                  count = heads.count * group;
    auto* scores = reinterpret_cast<float*>(task.scratch);
    const std::span queries(scores + heads_ * part_tokens, count * keys_.size(3));
    convert_(frame.at(query_.place + (part.sequence * query_.byte_stride(0) +
                                      first * keys_.size(3) * size_of(query_.dtype()))),
             query_.dtype(), std::ssize(queries), queries.data(), DType::float32);
    std::ranges::transform(queries, queries.begin(),
                           [scale = scale_](float x) { return x * scale; });

    std::array<TokenRun, part_tokens + 1> runs;
    kernels_.score(
        tokens_of(frame, keys_, part, heads,
                  address(frame, values_, part.sequence, part.first, heads.first), runs.data()),
        queries.data(), scores);
    float* result = frame.at<float>(results_) + number * result_size_;
    for (int64_t head = 0; head < count; ++head) {
      kernels_.exponentiate(scores + head * part_tokens, part.count,
                            result[sums_size_ + first + head],
                            result[sums_size_ + heads_ + first + head]);
    }
    float* sums = result + first * values_.size(3);
    std::fill_n(sums, count * values_.size(3), 0.0F);
    kernels_.add_values(tokens_of(frame, values_, part, heads,
                                  address(frame, keys_, next.sequence, next.first, 0), runs.data()),
                        scores, sums);
  }

  void merge(const Task& task, int64_t row) const {
    const int64_t head = row % heads_, width = values_.size(3);
    const int64_t* first_parts = task.frame.at<int64_t>(first_parts_) + row / heads_;
    const float* begin = task.frame.at<float>(results_) + first_parts[0] * result_size_;
    const float* end = task.frame.at<float>(results_) + first_parts[1] * result_size_;
    float greatest = -INFINITY;
    for (const float* part = begin; part < end; part += result_size_)
      greatest = std::max(greatest, part[sums_size_ + head]);
    const std::span merged(reinterpret_cast<float*>(task.scratch), width);
    std::ranges::fill(merged, 0.0F);
    float total = 0;
    for (const float* part = begin; part < end; part += result_size_) {
      const float weight = std::exp(part[sums_size_ + head] - greatest);
      total += weight * part[sums_size_ + heads_ + head];
      const float* sums = part + head * width;
      for (int64_t i = 0; i < width; ++i) merged[i] += weight * sums[i];
    }
    if (total != 0) {
      for (float& value : merged) value /= total;
    }
    convert_(merged.data(), DType::float32, width,
             task.frame.at(out_.place + row * width * size_of(out_.dtype())), out_.dtype());
  }

  Check check_;
  const AttentionKernels& kernels_;
  decltype(FormatKernels::convert) convert_;
  Array query_, keys_, values_, tables_, lengths_, out_;
  float scale_;
  int64_t most_tokens_;
  int64_t sequences_;
  int64_t heads_;  ///< Of the query.
  int64_t sums_size_, result_size_;
  int64_t most_parts_;
  Place first_parts_;  ///< The number of each sequence's first part, and then their count.
  Place results_;
  int workers_;
  int64_t tasks_;
};

void check_attention(const Check& check, const AttentionViews& given) {
  const auto& [query, key_cache, value_cache, block_tables, lengths, out] = given;
  check_caches(check, key_cache, value_cache);
  check.rank("query", query, 3);
  check.kernel_float("query", query);
  check.kernel_float("key_cache", key_cache);
  check.kernel_float("value_cache", value_cache);
  check.kernel_float("out", out);
  const int64_t sequences = query.size(0);
  check.shape("query", query, {sequences, query.size(1), key_cache.size(3)});
  check.that(key_cache.size(2) > 0 && query.size(1) % key_cache.size(2) == 0,
             "the query's {} heads must be a multiple of the cache's {}", query.size(1),
             key_cache.size(2));
  check.rank("block_tables", block_tables, 2);
  check.shape("block_tables", block_tables, {sequences, block_tables.size(1)});
  check.index_dtype("block_tables", block_tables);
  check.shape("lengths", lengths, {sequences});
  check.index_dtype("lengths", lengths);
  check.output("out", out, out.dtype(), {sequences, query.size(1), value_cache.size(3)});
}

int64_t row_capacity(const AttentionViews& given) {
  return given.block_tables.size(1) * given.key_cache.size(1);
}

void add_attention(Planner& planner, const AttentionViews& given, std::optional<float> scale,
                   int64_t most_tokens) {
  const float factor = scale.value_or(1 / std::sqrt(static_cast<float>(given.query.size(2))));
  planner.keep(std::make_shared<const Attention>(planner, given, factor, most_tokens))
      .add_phases(planner);
}

}  // namespace
}  // namespace ops::attention

void paged_attention(const Context& context, ConstView query, ConstView key_cache,
                     ConstView value_cache, ConstView block_tables, ConstView lengths, View out,
                     std::optional<float> scale) {
  Planner planner(context, "paged_attention");
  const ops::attention::AttentionViews given{query,        key_cache, value_cache,
                                             block_tables, lengths,   out};
  ops::attention::check_attention(planner.check(), given);
  check_apart(planner.check(), {{"out", out}},
              {{"query", query},
               {"key_cache", key_cache},
               {"value_cache", value_cache},
               {"block_tables", block_tables},
               {"lengths", lengths}});
  // A single call knows the lengths, so its workspace is for just those. The run reports a bad one.
  const Contiguous known(context, lengths);
  int64_t tokens = 0;
  for (int64_t s = 0; s < known.size(0); ++s) {
    if (below(known.indices()[s], ops::attention::row_capacity(given) + 1))
      tokens += known.indices()[s];
  }
  ops::attention::add_attention(planner, given, scale, tokens);
  planner.run_once();
}

Plan plan_paged_attention(const Context& context, ConstView query, ConstView key_cache,
                          ConstView value_cache, ConstView block_tables, ConstView lengths,
                          View out, std::optional<float> scale,
                          std::optional<int64_t> most_tokens) {
  return plan_of(context, "paged_attention", [&](Planner& planner) {
    const ops::attention::AttentionViews given{query,        key_cache, value_cache,
                                               block_tables, lengths,   out};
    ops::attention::check_attention(planner.check(), given);
    const int64_t capacity = query.size(0) * ops::attention::row_capacity(given);
    planner.check().that(most_tokens.value_or(0) >= 0, "most_tokens must not be negative, got {}",
                         most_tokens.value_or(0));
    ops::attention::add_attention(planner, given, scale,
                                  std::min(most_tokens.value_or(capacity), capacity));
  });
}

}  // namespace opsmith
