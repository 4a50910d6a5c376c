#include <algorithm>
#include <numeric>

#include "base/hash.h"
#include "ops/embedding/dynamic/table_ids.h"
#include "opsmith/dynamic_embedding.h"
#include "runtime/tasks.h"

namespace opsmith {

int64_t shard_of(int64_t id, int64_t shards) {
  // The constant keeps the shards even when the ids are themselves results of this finaliser.
  const uint64_t hash = mix64(static_cast<uint64_t>(id) + 0x9e3779b97f4a7c15);
  return static_cast<int64_t>((hash >> 32) * static_cast<uint64_t>(shards) >> 32);
}

ShardedIds shard_ids(const Context& context, std::span<const EmbeddingTable> tables,
                     const EmbeddingBatch& batch, int64_t shards, const EmbeddingOptions& options) {
  using ops::embedding::DistinctIds;
  const Check check("DynamicEmbedding");
  check.that(shards >= 1 && shards <= 1 << 20, "shards must be from 1 to 2^20, got {}", shards);
  ops::embedding::check_shapes(check, tables);
  const ops::embedding::TableIds given(check, context, ops::embedding::shapes_of(tables), batch,
                                       options);
  const IndexArray ids = given.ids.indices();
  const int64_t table_count = std::ssize(tables);
  const int workers = workers_for(context, given.ids.size(0) * cache_line);

  ShardedIds result;
  result.counts.resize(table_count * shards);
  result.places.resize(given.ids.size(0), -1);
  std::vector<DistinctIds> distinct(table_count, DistinctIds(0));
  run_tasks(context, workers, table_count, [&](int64_t t, int) {
    distinct[t] = DistinctIds(total_of(given.ranges[t]));
    for (const auto& [begin, end] : given.ranges[t]) {
      for (int64_t i = begin; i < end; ++i) result.places[i] = distinct[t].add(ids[i], 1);
    }
    for (const int64_t id : distinct[t].ids) ++result.counts[t * shards + shard_of(id, shards)];
  });

  std::vector<int64_t> next(result.counts.size() + 1);
  std::partial_sum(result.counts.begin(), result.counts.end(), next.begin() + 1);
  result.ids.resize(next.back());
  result.uses.resize(next.back());
  run_tasks(context, workers, table_count, [&](int64_t t, int) {
    const int64_t table_start = next[t * shards];
    std::vector<int32_t> moved(distinct[t].ids.size());
    for (size_t i = 0; i < moved.size(); ++i) {
      const int64_t place = next[t * shards + shard_of(distinct[t].ids[i], shards)]++;
      result.ids[place] = distinct[t].ids[i];
      result.uses[place] = distinct[t].uses[i];
      moved[i] = static_cast<int32_t>(place - table_start);
    }
    for (const auto& [begin, end] : given.ranges[t]) {
      for (int64_t i = begin; i < end; ++i) result.places[i] = moved[result.places[i]];
    }
  });
  return result;
}

}  // namespace opsmith
