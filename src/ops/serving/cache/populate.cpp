// Each policy finds its misses and their source rows first, which is where a call can fail, and
// only then changes the cache. Sets are independent, so threads take whole sets.

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <vector>

#include "ops/common/checked_indices.h"
#include "ops/common/radix_sort.h"
#include "ops/serving/cache/sets.h"
#include "ops/serving/tables.h"
#include "opsmith/row_cache.h"
#include "opsmith/sparse.h"

namespace opsmith {
namespace ops::serving {
namespace {

struct Miss {
  int64_t index;
  int64_t set;
  const std::byte* row;
  int64_t bytes;
};

struct Way {
  int64_t cost;
  int64_t location;
};

// FBGEMM sorts ways with a bitonic network, which decides which of two equally old rows leaves.
void sort_ways(std::vector<Way>& ways) {
  if (!std::has_single_bit(ways.size())) {
    std::ranges::sort(ways, {}, [](const Way& way) { return std::pair{way.cost, way.location}; });
    return;
  }
  const auto compare_with = [&](size_t mask) {
    for (size_t i = 0; i < ways.size(); ++i) {
      if (i < (i ^ mask) && ways[i].cost > ways[i ^ mask].cost) std::swap(ways[i], ways[i ^ mask]);
    }
  };
  for (size_t run = 1; run < ways.size(); run *= 2) {
    compare_with(2 * run - 1);
    for (size_t step = run / 2; step > 0; step /= 2) compare_with(step);
  }
}

/// One call's indices, with where each is in the cache, and its misses grouped by set.
class Request {
 public:
  /// Optionally keeps only the distinct indices, in ascending order.
  Request(const Check& check, const Context& context, const CacheSource& source,
          const ConstView& linear_indices, const RowCache& cache, bool deduplicate)
      : context_(context), cache_(cache), sets_(check, cache.residents) {
    check.rank("lxu_cache_weights", cache.rows, 2);
    check.output("lxu_cache_weights", cache.rows, DType::uint8,
                 {cache.residents.elements(), cache.rows.size(1)});
    check_statistics(check, cache.statistics);
    check.that(source.total_rows >= 0 && source.total_rows < INT64_MAX,
               "total_cache_hash_size must not be negative, got {}", source.total_rows);
    const auto given = checked_indices(check, context, "linear_cache_indices", linear_indices,
                                       source.total_rows + 1);
    check.addresses(DType::int32, given.size(0) + 1);
    indices.resize(given.size(0));
    for (int64_t i = 0; i < given.size(0); ++i) indices[i] = given.indices()[i];
    if (deduplicate) {
      std::vector<int64_t> unique(indices.size());
      counts.resize(indices.size());
      unique.resize(unique_indices(context, indices, unique, counts));
      indices = std::move(unique);
    }
    locations.resize(indices.size());
    for_each_range(context, std::ssize(indices), cache_line + 8 * sets_.ways(),
                   [&](int64_t begin, int64_t end) {
                     sets_.find(indices, begin, end, [&](int64_t i, int64_t location) {
                       locations[i] = indices[i] == source.total_rows ? -1 : location;
                     });
                   });
    list_misses(check, source);
  }

  int64_t miss_count() const { return std::ssize(misses_); }

  /// Calls `body(misses, ways)` for each set that has misses. `ways` is memory to reuse.
  template <class Body>
  void for_each_set(const Body& body) {
    std::vector<int64_t> starts;
    for (int64_t i = 0; i < miss_count(); ++i) {
      if (i == 0 || misses_[i].set != misses_[i - 1].set) starts.push_back(i);
    }
    starts.push_back(miss_count());
    const int64_t cost = 2 * cache_.rows.size(1) + cache_line * sets_.ways();
    for_each_segments(context_, {starts.data()}, std::ssize(starts) - 1, cost,
                      [&](int64_t first, int64_t last) {
                        std::vector<Way> ways;
                        for (int64_t s = first; s < last; ++s)
                          body(std::span(&misses_[starts[s]], starts[s + 1] - starts[s]), ways);
                      });
  }

  /// Fills `ways` with the set's, cheapest to evict first.
  template <class Cost>
  void order_ways(int64_t set, const Cost& cost, std::vector<Way>& ways) const {
    ways.clear();
    for (int64_t way = 0; way < sets_.ways(); ++way) {
      ways.push_back({cost(set * sets_.ways() + way), set * sets_.ways() + way});
    }
    sort_ways(ways);
  }

  void insert(const Miss& miss, int64_t location) const {
    cache_.residents.as<int64_t>()[location] = miss.index;
    std::memcpy(rows_of(cache_.rows).at(location), miss.row, miss.bytes);
  }

  std::vector<int64_t> indices;
  std::vector<int32_t> counts;
  std::vector<int64_t> locations;

 private:
  void list_misses(const Check& check, const CacheSource& source) {
    const int64_t features = std::ssize(source.tables);
    check.shape("cache_hash_size_cumsum", source.first_rows, {features + 1});
    check.index_dtype("cache_hash_size_cumsum", source.first_rows);
    check.index_vector("cache_index_table_map", source.feature_of_row);
    check.that(source.feature_of_row.size(0) >= source.total_rows,
               "cache_index_table_map has {} entries for {} rows", source.feature_of_row.size(0),
               source.total_rows);
    const Contiguous first_rows(context_, source.first_rows),
        feature_of_row(context_, source.feature_of_row);
    for (int64_t i = 0; i < std::ssize(indices); ++i) {
      const int64_t index = indices[i];
      if (locations[i] >= 0 || index == source.total_rows) continue;
      const int64_t feature = feature_of_row.indices()[index];
      check.that(below(feature, features),
                 "cache_index_table_map[{}] is {}, but there are {} features", index, feature,
                 features);
      const View& table = source.tables[feature].rows;
      const int64_t first = first_rows.indices()[feature];
      check.that(first >= 0 && below(index - first, table.size(0)),
                 "linear index {} is outside the {} rows of feature {}, which start at {}", index,
                 table.size(0), feature, first);
      check.that(table.size(1) <= cache_.rows.size(1),
                 "rows of feature {} take {} bytes, but lxu_cache_weights has shape {}", feature,
                 table.size(1), cache_.rows.shape());
      misses_.push_back(
          {index, sets_.set_of(index), rows_of(table).at(index - first), table.size(1)});
    }
    std::vector<Miss> spare(misses_.size());
    SortBuffers<Miss> buffers{misses_.data(), spare.data(), miss_count()};
    radix_sort(context_, sort_workers_for(context_, miss_count()), buffers,
               static_cast<int>(std::bit_width(static_cast<uint64_t>(sets_.count() - 1))),
               [](const Miss& miss) { return miss.set; });
    if (buffers.entries != misses_.data()) misses_.swap(spare);
  }

  const Context& context_;
  RowCache cache_;
  Sets sets_;
  std::vector<Miss> misses_;
};

void check_time(const Check& check, int64_t time) {
  check.that(time >= 1 && time < INT64_MAX, "time_stamp must count from 1, got {}", time);
}

void stamp_hits(const Request& request, int64_t time, int64_t* last_used) {
  for (const int64_t location : request.locations) {
    if (location >= 0) last_used[location] = time;
  }
}

}  // namespace
}  // namespace ops::serving

void lru_cache_populate(const Context& context, const CacheSource& source, ConstView linear_indices,
                        int64_t time, const RowCache& cache, View last_used) {
  const Check check("lru_cache_populate_byte");
  if (linear_indices.elements() == 0) return;
  ops::serving::check_tables(check, source.tables);
  ops::serving::check_time(check, time);
  check.output("lru_state", last_used, DType::int64, cache.residents.shape());
  ops::serving::Request request(check, context, source, linear_indices, cache, true);

  auto* stamps = last_used.as<int64_t>();
  ops::serving::stamp_hits(request, time, stamps);
  std::atomic<int64_t> left_out = 0;
  request.for_each_set(
      [&](std::span<const ops::serving::Miss> misses, std::vector<ops::serving::Way>& ways) {
        request.order_ways(misses[0].set, [&](int64_t location) { return stamps[location]; }, ways);
        size_t k = 0;
        for (; k < std::min(misses.size(), ways.size()) && ways[k].cost != time; ++k) {
          request.insert(misses[k], ways[k].location);
          stamps[ways[k].location] = time;
        }
        if (k < misses.size()) left_out += static_cast<int64_t>(misses.size() - k);
      });
  ops::serving::add_to(cache.statistics, ops::serving::calls, 1);
  ops::serving::add_to(cache.statistics, ops::serving::requested, linear_indices.size(0));
  ops::serving::add_to(cache.statistics, ops::serving::distinct, std::ssize(request.indices));
  ops::serving::add_to(cache.statistics, ops::serving::distinct_misses, request.miss_count());
  ops::serving::add_to(cache.statistics, ops::serving::conflict_misses, left_out);
}

void lfu_cache_populate(const Context& context, const CacheSource& source, ConstView linear_indices,
                        const RowCache& cache, View use_counts) {
  const Check check("lfu_cache_populate_byte");
  if (linear_indices.elements() == 0) return;
  ops::serving::check_tables(check, source.tables);
  ops::serving::Request request(check, context, source, linear_indices, cache, true);
  check.output("lfu_state", use_counts, DType::int64, {source.total_rows + 1});

  auto* uses = use_counts.as<int64_t>();
  for (int64_t i = 0; i < std::ssize(request.indices); ++i) {
    // The counts are the caller's, and may hold anything.
    int64_t& count = uses[request.indices[i]];
    count = std::clamp<int64_t>(count, 0, INT64_MAX - request.counts[i]) + request.counts[i];
  }
  const auto uses_of_resident = [&](int64_t location) {
    const int64_t index = cache.residents.as<int64_t>()[location];
    return below(index, source.total_rows) ? uses[index] : -1;
  };
  request.for_each_set([&](std::span<ops::serving::Miss> misses,
                           std::vector<ops::serving::Way>& ways) {
    std::ranges::sort(misses, {}, [&](const ops::serving::Miss& miss) {
      return std::pair{-uses[miss.index], miss.index};
    });
    request.order_ways(misses[0].set, uses_of_resident, ways);
    for (size_t k = 0;
         k < std::min(misses.size(), ways.size()) && ways[k].cost <= uses[misses[k].index]; ++k) {
      request.insert(misses[k], ways[k].location);
    }
  });
}

void direct_mapped_cache_populate(const Context& context, const CacheSource& source,
                                  ConstView linear_indices, int64_t time, const RowCache& cache,
                                  View last_used, View last_missed) {
  const Check check("direct_mapped_lru_cache_populate_byte");
  if (linear_indices.elements() == 0) return;
  ops::serving::check_tables(check, source.tables);
  ops::serving::check_time(check, time);
  ops::serving::Request request(check, context, source, linear_indices, cache, false);
  const Dims shape{cache.residents.size(0), 1};
  check.shape("lxu_cache_state", cache.residents, shape);
  check.output("lru_state", last_used, DType::int64, shape);
  check.output("lxu_cache_miss_timestamp", last_missed, DType::int64, shape);

  auto* stamps = last_used.as<int64_t>();
  ops::serving::stamp_hits(request, time, stamps);
  std::atomic<int64_t> inserted = 0;
  request.for_each_set(
      [&](std::span<const ops::serving::Miss> misses, std::vector<ops::serving::Way>&) {
        const int64_t set = misses[0].set;
        int64_t& claim = last_missed.as<int64_t>()[set];
        if (claim > time) return;
        claim = time + 1;
        if (stamps[set] == time) return;
        request.insert(misses[0], set);
        stamps[set] = time;
        inserted.fetch_add(1, std::memory_order_relaxed);
      });
  ops::serving::add_to(cache.statistics, ops::serving::calls, 1);
  ops::serving::add_to(cache.statistics, ops::serving::requested, linear_indices.size(0));
  ops::serving::add_to(cache.statistics, ops::serving::conflict_misses, inserted);
}

}  // namespace opsmith
