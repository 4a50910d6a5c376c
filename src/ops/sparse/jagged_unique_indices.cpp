#include <algorithm>
#include <cstring>
#include <vector>

#include "base/prefetch.h"
#include "ops/common/bytes.h"
#include "ops/common/checked_indices.h"
#include "opsmith/sparse.h"

namespace opsmith {
namespace {

/// Neighbouring features that share a table, and so their ids.
struct SharedIds {
  int64_t group;
  int64_t begin;
  int64_t end;
  int64_t distinct = 0;
  int64_t first_distinct = 0;
};

template <class Void>
BasicView<Void> part_of(const BasicView<Void>& vector, int64_t begin, int64_t end) {
  return {vector.template as<std::byte>() + begin * size_of(vector.dtype()),
          vector.dtype(),
          {end - begin}};
}

}  // namespace

int64_t jagged_unique_indices(const Context& context, ConstView table_starts, ConstView groups,
                              ConstView offsets, ConstView ids, const UniqueBags& out) {
  const Check check("jagged_unique_indices");
  check.index_vector("indices", ids);
  const Contiguous tables =
      checked_offsets(check, context, "hash_size_cumsum", table_starts, INT64_MAX);
  const int64_t features = tables.size(0) - 1, count = ids.size(0);
  const Contiguous given_groups =
      checked_offsets(check, context, "hash_size_offsets", groups, features);
  const Contiguous given_offsets = checked_offsets(check, context, "offsets", offsets, count);
  const IndexArray firsts = given_groups.indices(), starts = given_offsets.indices();
  const int64_t group_count = groups.size(0) - 1, bags = offsets.size(0) - 1;
  const int64_t samples = features > 0 ? bags / features : 0;
  check.that(firsts[0] == 0 && firsts[group_count] == features,
             "hash_size_offsets must run from 0 to the {} features, but run from {} to {}",
             features, firsts[0], firsts[group_count]);
  check.that(bags == features * samples && starts[0] == 0 && starts[bags] == count,
             "offsets must have {} * batch size + 1 entries from 0 to {}, got {} from {} to {}",
             features, count, bags + 1, starts[0], starts[bags]);
  check.index_dtype("lengths", out.lengths);
  check.output("lengths", out.lengths, out.lengths.dtype(), {bags});
  check.output("unique", out.ids, ids.dtype(), {count});
  check.output("inverse", out.inverse, DType::int64, {count});

  // FBGEMM adds each table's start to its ids and sorts them all. Sorting table by table gives the
  // same, and also keeps a raw id that lies past its table from merging with the next table's.
  std::vector<SharedIds> runs;
  for (int64_t group = 0; group < group_count; ++group) {
    for (int64_t f = firsts[group]; f < firsts[group + 1]; ++f) {
      if (f == firsts[group] || tables.indices()[f] != tables.indices()[f - 1])
        runs.push_back({group, starts[f * samples], 0});
      runs.back().end = starts[(f + 1) * samples];
    }
  }
  std::vector<int64_t> costs;
  for (const SharedIds& run : runs) costs.push_back((run.end - run.begin) * cache_line);
  const Contiguous input(context, ids);
  const Buffer scratch(2 * count * int64_t{sizeof(int32_t)});
  const View counts(scratch.data<int32_t>(), {count}),
      order(scratch.data<int32_t>() + count, {count});
  for_each_job(context, costs, [&](const Context& threads, int64_t job) {
    const auto [group, begin, end, distinct, first] = runs[job];
    runs[job].distinct = unique_indices(threads, part_of<const void>(input, begin, end),
                                        part_of(out.ids, begin, end), part_of(counts, begin, end),
                                        part_of(order, begin, end));
  });

  int64_t total = 0;
  std::vector<int64_t> group_totals(group_count);
  const int64_t size = size_of(ids.dtype());
  for (SharedIds& run : runs) {
    if (run.distinct > 0) {
      std::memmove(out.ids.as<std::byte>() + total * size,
                   out.ids.as<std::byte>() + run.begin * size, run.distinct * size);
    }
    run.first_distinct = total;
    total += run.distinct;
    group_totals[run.group] += run.distinct;
  }
  zero_bytes(context, out.ids, total * size, out.ids.bytes());
  run_tasks(context, workers_for(context, 16 * count), std::ssize(runs), [&](int64_t job, int) {
    const SharedIds& run = runs[job];
    const int32_t* sorted = order.as<int32_t>() + run.begin;
    for (int64_t u = 0; u < run.distinct; ++u) {
      for (int32_t left = counts.as<int32_t>()[run.begin + u]; left > 0; --left)
        out.inverse.as<int64_t>()[run.begin + *sorted++] = run.first_distinct + u;
    }
  });
  with_index_type(out.lengths.dtype(), [&]<class T>(T) {
    for (int64_t group = 0; group < group_count; ++group) {
      T* lengths = out.lengths.as<T>() + firsts[group] * samples;
      const int64_t own = (firsts[group + 1] - firsts[group]) * samples;
      if (own == 0) continue;
      const auto least = static_cast<T>(group_totals[group] / own);
      std::fill(std::fill_n(lengths, group_totals[group] % own, least + 1), lengths + own, least);
    }
  });
  return total;
}

}  // namespace opsmith
