#include <array>
#include <cmath>

#include "base/arithmetic.h"
#include "base/overlap.h"
#include "kernels/attention/kernels.h"
#include "kernels/formats/kernels.h"
#include "ops/attention/caches.h"
#include "ops/common/contiguous.h"
#include "opsmith/kv_cache.h"
#include "runtime/scratch.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace ops::attention {
namespace {

// A run of all heads is in the caches when its turn comes, so it must not be long.
constexpr int64_t run_tokens = 16;

struct Part {
  int64_t sequence;
  int64_t first;
  int64_t count;
};

class Attention {
 public:
  Attention(const Check& check, const Context& context, const ConstView& query,
            const ConstView& keys, const ConstView& values, const ConstView& block_tables,
            const ConstView& lengths, float scale)
      : context_(context),
        kernels_(attention_kernels(context.isa())),
        query_(context, query, 1),
        keys_(keys),
        values_(values),
        tables_(context, block_tables),
        scale_(scale),
        heads_(query.size(1)),
        sums_size_(heads_ * values.size(3)),
        result_size_(round_up(sums_size_ + 2 * heads_, 16)) {
    plan(check, Contiguous(context, lengths).indices());
  }

  void run(const View& out) const {
    const int64_t token_cost =
        (keys_.size(3) + values_.size(3)) * (keys_.size(2) * size_of(keys_.dtype()) + heads_ / 2);
    const int workers = workers_for(context_, tokens_ * token_cost);
    const int64_t worker_size = round_up(heads_ * (part_tokens + keys_.size(3)), 16);
    Scratch scratch(4 * (workers * worker_size + std::ssize(parts_) * result_size_));
    auto* work = scratch.take<float>(workers * worker_size);
    auto* results = scratch.take<float>(std::ssize(parts_) * result_size_);
    run_tasks(context_, workers, std::ssize(parts_), [&](int64_t part, int worker) {
      attend(part, work + worker * worker_size, results + part * result_size_);
    });
    const int64_t rows = out.size(0) * heads_;
    const int64_t cost = 4 * values_.size(3) * (std::ssize(parts_) / out.size(0) + 1);
    for_each_range(context_, rows, cost, [&](int64_t first, int64_t last) {
      std::vector<float> merged(values_.size(3));
      for (int64_t row = first; row < last; ++row) {
        merge(row / heads_, row % heads_, results, merged);
        format_kernels(context_.isa())
            .convert(merged.data(), DType::float32, values_.size(3),
                     out.as<std::byte>() + row * values_.size(3) * size_of(out.dtype()),
                     out.dtype());
      }
    });
  }

 private:
  void plan(const Check& check, IndexArray lengths) {
    const int64_t block_size = keys_.size(1);
    for (int64_t s = 0; s < query_.size(0); ++s) {
      const int64_t length = lengths[s];
      check.that(length >= 0 && length <= tables_.size(1) * block_size,
                 "lengths[{}] is {}, but a row of block_tables holds from 0 to {} tokens", s,
                 length, tables_.size(1) * block_size);
      for (int64_t i = 0; i * block_size < length; ++i) {
        check.that(below(block_at(s, i), keys_.size(0)),
                   "block_tables[{}, {}] is {}, but there are {} blocks", s, i, block_at(s, i),
                   keys_.size(0));
      }
      first_parts_.push_back(std::ssize(parts_));
      for (int64_t first = 0; first < length; first += part_tokens)
        parts_.push_back({s, first, std::min(part_tokens, length - first)});
      tokens_ += length;
    }
    first_parts_.push_back(std::ssize(parts_));
  }

  int64_t block_at(int64_t sequence, int64_t i) const {
    return tables_.indices()[sequence * tables_.size(1) + i];
  }

  const std::byte* address(const ConstView& cache, int64_t sequence, int64_t token) const {
    return cache.as<std::byte>() +
           block_at(sequence, token / cache.size(1)) * cache.byte_stride(0) +
           token % cache.size(1) * cache.byte_stride(1);
  }

  CachedTokens tokens_of(const ConstView& cache, const Part& part, const std::byte* then,
                         TokenRun* runs) const {
    int64_t count = 0;
    const int64_t end = part.first + part.count;
    for (int64_t token = part.first; token < end; token += runs[count++].count) {
      runs[count] = {address(cache, part.sequence, token),
                     std::min({run_tokens, end - token, cache.size(1) - token % cache.size(1)})};
    }
    runs[count] = {then, 0};
    return {runs,
            count,
            cache.byte_stride(1),
            cache.byte_stride(2),
            cache.size(2),
            heads_ / cache.size(2),
            cache.size(3),
            cache.dtype()};
  }

  /// A part's result is each head's weighted values, then its greatest score, then its total
  /// weight.
  void attend(int64_t number, float* scores, float* result) const {
    const Part& part = parts_[number];
    const Part& next = parts_[std::min<int64_t>(number + 1, std::ssize(parts_) - 1)];
    float* queries = scores + heads_ * part_tokens;
    const int64_t query_size = heads_ * keys_.size(3);
    format_kernels(context_.isa())
        .convert(query_.as<std::byte>() + part.sequence * query_.byte_stride(0), query_.dtype(),
                 query_size, queries, DType::float32);
    std::transform(queries, queries + query_size, queries,
                   [scale = scale_](float x) { return x * scale; });

    std::array<TokenRun, part_tokens + 1> runs;
    kernels_.score(tokens_of(keys_, part, address(values_, part.sequence, part.first), runs.data()),
                   queries, scores);
    for (int64_t head = 0; head < heads_; ++head) {
      kernels_.exponentiate(scores + head * part_tokens, part.count, result[sums_size_ + head],
                            result[sums_size_ + heads_ + head]);
    }
    std::fill_n(result, sums_size_, 0.0F);
    kernels_.add_values(
        tokens_of(values_, part, address(keys_, next.sequence, next.first), runs.data()), scores,
        result);
  }

  void merge(int64_t sequence, int64_t head, const float* results,
             std::vector<float>& merged) const {
    const float* begin = results + first_parts_[sequence] * result_size_;
    const float* end = results + first_parts_[sequence + 1] * result_size_;
    float greatest = -INFINITY;
    for (const float* part = begin; part < end; part += result_size_)
      greatest = std::max(greatest, part[sums_size_ + head]);
    std::ranges::fill(merged, 0.0F);
    float total = 0;
    for (const float* part = begin; part < end; part += result_size_) {
      const float weight = std::exp(part[sums_size_ + head] - greatest);
      total += weight * part[sums_size_ + heads_ + head];
      const float* sums = part + head * merged.size();
      for (size_t i = 0; i < merged.size(); ++i) merged[i] += weight * sums[i];
    }
    if (total == 0) return;
    for (float& value : merged) value /= total;
  }

  const Context& context_;
  const AttentionKernels& kernels_;
  Contiguous query_;
  ConstView keys_;
  ConstView values_;
  Contiguous tables_;
  float scale_;
  int64_t heads_;
  int64_t sums_size_;
  int64_t result_size_;
  int64_t tokens_ = 0;
  std::vector<Part> parts_;
  std::vector<int64_t> first_parts_;  ///< By sequence.
};

}  // namespace
}  // namespace ops::attention

void paged_attention(const Context& context, ConstView query, ConstView key_cache,
                     ConstView value_cache, ConstView block_tables, ConstView lengths, View out,
                     std::optional<float> scale) {
  const Check check("paged_attention");
  ops::attention::check_caches(check, key_cache, value_cache);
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
  check_apart(check, {{"out", out}},
              {{"query", query},
               {"key_cache", key_cache},
               {"value_cache", value_cache},
               {"block_tables", block_tables}});
  const ops::attention::Attention attention(
      check, context, query, key_cache, value_cache, block_tables, lengths,
      scale.value_or(1 / std::sqrt(static_cast<float>(query.size(2)))));
  if (out.elements() > 0) attention.run(out);
}

}  // namespace opsmith
