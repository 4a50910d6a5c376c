// A stable counting sort by rank. Chunks of bags count their ids per rank, and then each writes its
// ids from the positions that those counts give.

#include <cstring>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/prefetch.h"
#include "base/search.h"
#include "ops/common/bytes.h"
#include "ops/common/checked_indices.h"
#include "ops/sparse/bucket_rule.h"
#include "ops/sparse/integer_sums.h"
#include "opsmith/sparse.h"

namespace opsmith {
namespace {

using ops::sparse::BucketRule;

/// Bags [first, last) of one feature.
struct Chunk {
  const BucketRule* rule;
  int64_t first;
  int64_t last;
};

struct Job {
  int64_t ranks;
  int64_t bags;
  const int64_t* starts;
  const void* ids;
  const std::byte* weights;
  int64_t weight_bytes;
  const Buckets& out;
};

std::vector<int64_t> feature_starts(const Check& check, const Context& context,
                                    const ConstView& batch_sizes, int64_t features, int64_t bags) {
  std::vector<int64_t> starts(features + 1);
  if (batch_sizes.present()) {
    check.shape("batch_size_per_feature", batch_sizes, {features});
    const Contiguous sizes =
        checked_indices(check, context, "batch_size_per_feature", batch_sizes, bags + 1);
    for (int64_t f = 0; f < features; ++f) starts[f + 1] = starts[f] + sizes.indices()[f];
  } else {
    for (int64_t f = 0; f < features; ++f) starts[f + 1] = starts[f] + bags / features;
  }
  check.that(starts.back() == bags, "lengths has {} entries, but the {} features have {} bags",
             bags, features, starts.back());
  return starts;
}

template <class Id>
void count_ranks(const Job& job, const Chunk& chunk, int64_t* counts) {
  const auto* ids = static_cast<const Id*>(job.ids);
  const int64_t end = job.starts[chunk.last];
  chunk.rule->visit([&](const auto place) {
    for (int64_t i = job.starts[chunk.first]; i < end; ++i) ++counts[place(ids[i]).rank];
  });
}

void move_weight(std::byte* to, const std::byte* from, int64_t bytes) {
  // The usual size as a constant, which makes the copy one instruction.
  bytes == 4 ? std::memcpy(to, from, 4) : std::memcpy(to, from, bytes);
}

// `cursors` holds the chunk's first output position for each rank, and has room for a copy.
template <class Id, class Length>
void scatter(const Job job, const Chunk& chunk, int64_t* cursors) {
  const auto* ids = static_cast<const Id*>(job.ids);
  auto* new_lengths = job.out.lengths.as<Length>();
  auto* new_ids = job.out.ids.as<Id>();
  auto* weights = job.out.weights.as<std::byte>();
  auto* positions = job.out.positions.as<Id>();
  auto* destinations = job.out.destinations.as<Id>();
  auto* ranks = job.out.ranks.as<Id>();
  const bool keep_ids = chunk.rule->keep_ids;
  int64_t* bag_starts = cursors + job.ranks;
  std::copy_n(cursors, job.ranks, bag_starts);
  chunk.rule->visit([&](const auto place) {
    for (int64_t bag = chunk.first; bag < chunk.last; ++bag) {
      const int64_t begin = job.starts[bag];
      const int64_t end = job.starts[bag + 1];
      for (int64_t i = begin; i < end; ++i) {
        const auto [rank, id] = place(ids[i]);
        const int64_t to = cursors[rank]++;
        new_ids[to] = keep_ids ? ids[i] : static_cast<Id>(id);
        if (weights)
          move_weight(weights + to * job.weight_bytes, job.weights + i * job.weight_bytes,
                      job.weight_bytes);
        if (positions) positions[to] = static_cast<Id>(i - begin);
        if (destinations) destinations[i] = static_cast<Id>(to);
        if (ranks) ranks[i] = static_cast<Id>(rank);
      }
      for (int64_t rank = 0; rank < job.ranks; ++rank) {
        new_lengths[rank * job.bags + bag] =
            static_cast<Length>(cursors[rank] - std::exchange(bag_starts[rank], cursors[rank]));
      }
    }
  });
}

// Ids are read as unsigned, so negative ones are huge.
template <class Id>
void bucketize(const Context& context, int workers, const Job& job,
               const std::vector<Chunk>& chunks) {
  // A line of padding keeps two threads' counters apart.
  const int64_t stride = 2 * job.ranks + cache_line / static_cast<int64_t>(sizeof(int64_t));
  std::vector<int64_t> cursors(stride * chunks.size());
  run_tasks(context, workers, std::ssize(chunks),
            [&](int64_t c, int) { count_ranks<Id>(job, chunks[c], &cursors[c * stride]); });
  int64_t position = 0;
  for (int64_t rank = 0; rank < job.ranks; ++rank) {
    for (int64_t c = 0; c < std::ssize(chunks); ++c) {
      position += std::exchange(cursors[c * stride + rank], position);
    }
  }
  const auto write =
      job.out.lengths.dtype() == DType::int64 ? scatter<Id, int64_t> : scatter<Id, int32_t>;
  run_tasks(context, workers, std::ssize(chunks),
            [&](int64_t c, int) { write(job, chunks[c], &cursors[c * stride]); });
}

void check_outputs(const Check& check, const ConstView& lengths, const ConstView& ids,
                   const ConstView& weights, int64_t ranks, const Buckets& out) {
  check.output("the new lengths", out.lengths, lengths.dtype(), {ranks * lengths.elements()});
  check.output("the new ids", out.ids, ids.dtype(), ids.shape());
  for (const View* view : {&out.positions, &out.destinations, &out.ranks}) {
    if (!view->present()) continue;
    check.output("each output per id", *view, ids.dtype(), ids.shape());
    check.addresses(ids.dtype(), ids.size(0));
  }
  if (!weights.present() && !out.weights.present()) return;
  check.shape("weights", weights, with_trailing(ids.shape(), weights));
  check.output("the new weights", out.weights, weights.dtype(), weights.shape());
}

}  // namespace

void block_bucketize(const Context& context, ConstView lengths, ConstView ids, ConstView weights,
                     const Bucketing& bucketing, const Buckets& out) {
  const Check check("block_bucketize_sparse_features");
  check.index_dtype("lengths", lengths);
  check.index_vector("indices", ids);
  const auto rules = ops::sparse::bucket_rules(check, context, bucketing);
  check_outputs(check, lengths, ids, weights, bucketing.ranks, out);
  const int64_t bags = lengths.elements();
  const auto features =
      feature_starts(check, context, bucketing.batch_sizes, std::ssize(rules), bags);
  const Buffer buffer((bags + 1) * static_cast<int64_t>(sizeof(int64_t)));
  auto* starts = buffer.data<int64_t>();
  ops::sparse::starts_of_lengths(check, context, Contiguous(context, lengths).indices(), bags, 1,
                                 ids.size(0), starts);
  check.that(starts[bags] == ids.size(0), "lengths add up to {}, which != indices.numel() ({})",
             starts[bags], ids.size(0));
  // Otherwise the size of the output bounds the work that is done for each rank.
  if (bags == 0) return;

  const auto cost_before = [&](int64_t bag) {
    return 32 * starts[bag] + 8 * bucketing.ranks * bag;
  };
  const int workers = workers_for(context, cost_before(bags));
  const int64_t task_cost = task_cost_for(cost_before(bags), workers);
  std::vector<Chunk> chunks;
  for (size_t f = 0; f < rules.size(); ++f) {
    for (int64_t first = features[f]; first < features[f + 1]; first = chunks.back().last) {
      chunks.push_back(
          {&rules[f], first, first_position(first + 1, features[f + 1], [&](int64_t bag) {
             return cost_before(bag) - cost_before(first) >= task_cost;
           })});
    }
  }

  const Contiguous input(context, ids);
  const Contiguous input_weights(context, weights);
  const Job job{bucketing.ranks,    bags, starts, input.data(), input_weights.as<std::byte>(),
                row_bytes(weights), out};
  (ids.dtype() == DType::int64 ? bucketize<uint64_t> : bucketize<uint32_t>)(context, workers, job,
                                                                            chunks);
}

}  // namespace opsmith
