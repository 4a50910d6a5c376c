#include "ops/attention/jagged_batch.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/arithmetic.h"
#include "ops/common/checked_indices.h"
#include "runtime/tasks.h"

namespace opsmith::ops::attention {
namespace {

/// Copying a token's rows takes about as long as so many of its pairs.
constexpr int64_t pairs_per_token = 24;

void check_arrays(const Check& check, const JaggedSequences& given, bool may_be_cached) {
  using Named = std::pair<std::string_view, ConstView>;
  for (const auto& [name, view] : {Named{"q", given.query}, {"k", given.key}, {"v", given.value}}) {
    check.kernel_float(name, view);
    check.that(view.rank() == 3, "{} must be [tokens, heads, width], got shape {}", name,
               view.shape());
  }
  const int64_t tokens = given.key.size(0);
  check.that(may_be_cached || given.query.size(0) == tokens,
             "q has {} tokens, but k has {}; only hstu_attention takes a cached history",
             given.query.size(0), tokens);
  check.shape("k", given.key, {tokens, given.query.size(1), given.query.size(2)});
  check.shape("v", given.value, {tokens, given.query.size(1), given.value.size(2)});
}

void check_rule(const Check& check, const HstuOptions& rule, int64_t sequences) {
  check.that(rule.max_seq_len > 0, "max_seq_len must be positive, got {}", rule.max_seq_len);
  for (const auto& [name, value] : {std::pair{"max_attn_len", rule.max_attn_len},
                                    {"contextual_seq_len", rule.contextual_seq_len},
                                    {"min_full_attn_seq_len", rule.min_full_attn_seq_len}})
    check.that(value >= 0, "{} must not be negative, got {}", name, value);
  if (!rule.num_targets.present()) return;
  check.index_vector("num_targets", rule.num_targets);
  check.shape("num_targets", rule.num_targets, {sequences});
}

int64_t most_blocks(const JaggedSequences& given) {
  return std::min(given.offsets.size(0), given.query.size(0)) + given.query.size(0) / tile_queries;
}

int workers_for_pairs(const Context& context, double pairs, int64_t widths, int64_t products) {
  const double cost = pairs * static_cast<double>((widths + 32) * products) / 4;
  return workers_for(context, static_cast<int64_t>(std::min(cost, 0x1p40)));
}

void sort_longest_first(TaskList& tasks) {
  std::ranges::sort(tasks, std::greater{}, &JaggedTask::pairs);
}

}  // namespace

void check_jagged_shapes(const Check& check, const JaggedSequences& given, const HstuOptions& rule,
                         bool may_be_cached) {
  check_arrays(check, given, may_be_cached);
  check.index_vector("offsets", given.offsets);
  check.that(given.offsets.size(0) > 0, "offsets must not be empty");
  check_rule(check, rule, given.offsets.size(0) - 1);
}

// The sequences are taken as equally long, which gives the least work that there can be.
ForwardBounds::ForwardBounds(const Context& context, const JaggedSequences& given) {
  const int64_t sequences = given.offsets.size(0), heads = given.query.size(1);
  const int64_t keys_seen = given.key.size(0) / (2 * std::max<int64_t>(sequences - 1, 1));
  const double pairs = std::max(
      static_cast<double>(given.query.size(0)) * static_cast<double>(keys_seen + pairs_per_token),
      static_cast<double>(given.key.size(0) * pairs_per_token));
  workers = workers_for_pairs(context, pairs * static_cast<double>(heads),
                              given.key.size(2) + given.value.size(2), 2);
  tasks = most_blocks(given) * heads;
  bytes = sequences * int64_t{sizeof(Sequence)} + 3 * int64_t{alignof(std::max_align_t)} +
          most_blocks(given) * int64_t{sizeof(JaggedBatch::QueryBlock) + sizeof(JaggedTask)};
}

JaggedBatch::JaggedBatch(const Check& check, const Context& context, const JaggedSequences& given,
                         const HstuOptions& rule, bool may_be_cached,
                         std::pmr::memory_resource* memory)
    : sequences_(memory), blocks_(memory) {
  check_jagged_shapes(check, given, rule, may_be_cached);
  heads_ = given.query.size(1);
  widths_ = given.key.size(2) + given.value.size(2);
  const int64_t tokens = given.key.size(0), queries = given.query.size(0);
  const Contiguous bounds = checked_offsets(check, context, "offsets", given.offsets, tokens);
  const IndexArray offsets = bounds.indices();
  const int64_t count = bounds.size(0) - 1;
  check.that(offsets[0] == 0 && offsets[count] == tokens,
             "offsets must go from 0 to the number of tokens ({}), but go from {} to {}", tokens,
             offsets[0], offsets[count]);
  const Contiguous targets(context, rule.num_targets);
  const bool cached = queries != tokens;
  check.that(!cached || (count > 0 && queries % count == 0),
             "q has {} rows, which is neither one for each of {} tokens nor the same number for "
             "each of {} sequences",
             queries, tokens, count);

  sequences_.reserve(count);
  blocks_.reserve(most_blocks(given));
  for (int64_t s = 0; s < count; ++s) {
    const Range keys{offsets[s], offsets[s + 1]};
    const Range own = cached ? Range{queries / count * s, queries / count * (s + 1)} : keys;
    const int64_t length = keys.count(), candidates = targets.present() ? targets.indices()[s] : 0;
    check.that(length <= rule.max_seq_len, "sequence {} has {} tokens, but max_seq_len is {}", s,
               length, rule.max_seq_len);
    check.that(own.count() <= length,
               "q has {} rows for each sequence, but sequence {} has only {}", own.count(), s,
               length);
    check.that(candidates >= 0 && candidates <= length,
               "num_targets[{}] is {}, but that sequence has {} tokens", s, candidates, length);
    if (length == 0) continue;
    sequences_.push_back({keys, own, {length, candidates, rule}, std::ssize(blocks_)});
    add_blocks(sequences_.back());
  }
}

void JaggedBatch::add_blocks(const Sequence& sequence) {
  const int64_t length = sequence.keys.count();
  for (int64_t first = sequence.token_of(0); first < length; first += tile_queries) {
    QueryBlock block{{}, {first, std::min(first + tile_queries, length)}, 0};
    for (int64_t token = first; token < block.tokens.end; ++token) {
      const Range run = sequence.visibility.run_of(token);
      block.runs = block.runs.joined(run);
      block.pairs += run.count() + pairs_per_token;
    }
    // A few queries against a long history spend their time on copying it.
    block.pairs = std::max(block.pairs, block.runs.count() * pairs_per_token);
    pairs_ += blocks_.emplace_back(block).pairs;
  }
}

bool JaggedBatch::sees(const Sequence& sequence, int64_t first_query, const Range& keys) const {
  const QueryBlock& block = block_at(sequence, first_query);
  return block.runs.overlaps(keys) || block.tokens.overlaps(keys);
}

int64_t JaggedBatch::pairs_of(const Sequence& sequence) const {
  int64_t pairs = 0;
  for (int64_t first = 0; first < sequence.queries.count(); first += tile_queries)
    pairs += block_at(sequence, first).pairs;
  return pairs;
}

int JaggedBatch::workers_for_products(const Context& context, int64_t products) const {
  return workers_for_pairs(context, static_cast<double>(pairs_) * static_cast<double>(heads_),
                           widths_, products);
}

void JaggedBatch::cut_by_queries(const Sequence& sequence, int workers, TaskList& tasks) const {
  const int64_t enough = workers == 1 ? INT64_MAX : pairs_ / (8 * int64_t{workers}) * heads_;
  for (int64_t end = 0; end < sequence.queries.count();) {
    JaggedTask task{&sequence, 0, {end, end}, {}, 0, true, false};
    do {
      const QueryBlock& block = block_at(sequence, end);
      task.keys = task.keys.joined(block.runs).joined(block.tokens);
      task.pairs += block.pairs;
      task.queries.end = end += block.tokens.count();
    } while (end < sequence.queries.count() && task.pairs < enough &&
             task.queries.count() < most_forward_queries);
    task.keys = {task.keys.first / tile_keys * tile_keys,
                 std::min(round_up(task.keys.end, tile_keys), sequence.keys.count())};
    tasks.push_back(task);
  }
}

void JaggedBatch::cut_by_keys(const Sequence& sequence, TaskList& tasks) const {
  const int64_t length = sequence.keys.count(), queries = sequence.queries.count();
  for (int64_t first = 0; first < length; first += tile_keys) {
    JaggedTask task{&sequence, 0, {}, {first, std::min(first + tile_keys, length)}, 0, false, true};
    for (int64_t query = 0; query < queries; query += tile_queries) {
      if (!sees(sequence, query, task.keys)) continue;
      task.queries = task.queries.joined({query, std::min(query + tile_queries, queries)});
      task.pairs += tile_queries * tile_keys;
    }
    tasks.push_back(task);
  }
}

// The tasks are dealt out from the longest down, so that each worker's share ends with short ones.
JaggedTasks JaggedBatch::for_each_head(int workers, const TaskList& tasks) const {
  const int64_t count = std::ssize(tasks) * heads_;
  JaggedTasks dealt{static_cast<int>(std::clamp<int64_t>(count, 1, workers)), {}};
  dealt.tasks.reserve(count);
  // Where a share is shorter than the one before, it still has to begin with a long task.
  int64_t next_extra = count / dealt.workers * dealt.workers;
  for (int share = 0; share < dealt.workers; ++share) {
    const int64_t size =
        part_start(count, dealt.workers, share + 1) - part_start(count, dealt.workers, share);
    for (int64_t i = 0; i < size; ++i) {
      const int64_t number = i < count / dealt.workers ? i * dealt.workers + share : next_extra++;
      dealt.tasks.emplace_back(tasks[number / heads_]).head = number % heads_;
    }
  }
  return dealt;
}

TaskList JaggedBatch::forward_tasks_of_a_head(int workers) const {
  TaskList tasks(blocks_.get_allocator());
  tasks.reserve(blocks_.size());
  for (const Sequence& sequence : sequences_) cut_by_queries(sequence, workers, tasks);
  sort_longest_first(tasks);
  return tasks;
}

JaggedTasks JaggedBatch::forward_tasks(const Context& context) const {
  const int workers = workers_for_products(context, 2);
  return for_each_head(workers, forward_tasks_of_a_head(workers));
}

// A task that takes a whole head makes each tile's scores once, in five products. A head that is
// too long for one worker has tasks for its queries' gradients and others for its keys', which
// take seven between them. Both ways add the same terms in the same order.
JaggedTasks JaggedBatch::backward_tasks(const Context& context) const {
  const int workers = workers_for_products(context, 5);
  TaskList tasks;
  for (const Sequence& sequence : sequences_) {
    const int64_t pairs = pairs_of(sequence);
    if (5 * pairs * workers <= 7 * pairs_ * heads_) {
      tasks.push_back(
          {&sequence, 0, {0, sequence.queries.count()}, {0, sequence.keys.count()}, pairs});
    } else {
      cut_by_queries(sequence, workers, tasks);
      cut_by_keys(sequence, tasks);
    }
  }
  sort_longest_first(tasks);
  return for_each_head(workers, tasks);
}

}  // namespace opsmith::ops::attention
