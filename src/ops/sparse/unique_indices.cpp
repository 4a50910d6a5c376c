#include <algorithm>
#include <bit>
#include <limits>
#include <mutex>
#include <numeric>
#include <vector>

#include "base/check.h"
#include "ops/common/bytes.h"
#include "ops/common/contiguous.h"
#include "ops/common/radix_sort.h"
#include "opsmith/sparse.h"
#include "runtime/scratch.h"

namespace opsmith {
namespace {

// Keys are distances from the least id, so only the bits in which ids differ are sorted.
template <class Key>
struct Plain {
  Key key;
};
template <class Key>
struct Placed {
  Key key;
  int32_t position;
};

struct UniqueJob {
  IndexArray ids;
  int64_t count;
  uint64_t least;
  int key_bits;
  View unique, counts, order;
};

std::pair<int64_t, int64_t> least_and_greatest(const Context& context, IndexArray ids,
                                               int64_t count) {
  std::pair range{ids[0], ids[0]};
  std::mutex mutex;
  for_each_range(context, count, sizeof(int64_t), [&](int64_t begin, int64_t end) {
    int64_t least = ids[begin];
    int64_t greatest = least;
    // A new extreme is rare, so a branch is cheaper than two chains of selections.
    for (int64_t i = begin; i < end; ++i) {
      if (static_cast<uint64_t>(ids[i]) - least > static_cast<uint64_t>(greatest) - least) {
        least = std::min(least, ids[i]);
        greatest = std::max(greatest, ids[i]);
      }
    }
    const std::scoped_lock lock(mutex);
    range = {std::min(range.first, least), std::max(range.second, greatest)};
  });
  return range;
}

// Writes the runs that end in [begin, end), the first of which is number `run`. Branch-free: an
// entry inside a run is written too, and then overwritten by the one that ends it.
template <class Entry, class Id>
void write_runs(const UniqueJob& job, const Entry* sorted, int64_t begin, int64_t end, int64_t run,
                int64_t last_run, Id* unique) {
  auto* counts = job.counts.as<int32_t>();
  const uint64_t least = job.least;
  const int64_t count = job.count;
  int64_t start =
      std::partition_point(sorted, sorted + begin,
                           [&](const Entry& entry) { return entry.key < sorted[begin].key; }) -
      sorted;
  for (int64_t i = begin; i < end && run < last_run; ++i) {
    unique[run] = static_cast<Id>(least + sorted[i].key);
    if (counts != nullptr) counts[run] = static_cast<int32_t>(i + 1 - start);
    const int64_t ends = i + 1 == count || sorted[i + 1].key != sorted[i].key;
    start += ends * (i + 1 - start);
    run += ends;
  }
}

template <class Entry>
int64_t sort_and_encode(const Context& context, const UniqueJob& job) {
  constexpr bool placed = requires(Entry entry) { entry.position; };
  const int64_t count = job.count;
  Scratch scratch(2 * count * static_cast<int64_t>(sizeof(Entry)));
  SortBuffers<Entry> buffers{scratch.take<Entry>(count), scratch.take<Entry>(count), count};
  for_each_range(
      context, count, 16,
      [ids = job.ids, least = job.least, entries = buffers.entries](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          entries[i].key = static_cast<decltype(Entry::key)>(ids[i] - least);
          if constexpr (placed) entries[i].position = static_cast<int32_t>(i);
        }
      });
  const int workers = sort_workers_for(context, count);
  radix_sort(context, workers, buffers, job.key_bits, [](const Entry& entry) { return entry.key; });

  const Entry* sorted = buffers.entries;
  const auto slice = [&](int64_t part) { return part_start(count, workers, part); };
  std::vector<int64_t> runs(workers + 1);
  run_tasks(context, workers, workers, [&](int64_t part, int) {
    const int64_t begin = slice(part);
    const int64_t end = slice(part + 1);
    int64_t ends = end == count ? 1 : 0;
    for (int64_t i = begin; i < std::min(end, count - 1); ++i)
      ends += sorted[i + 1].key != sorted[i].key;
    runs[part + 1] = ends;
    if constexpr (placed) {
      for (int64_t i = begin; i < end; ++i) job.order.as<int32_t>()[i] = sorted[i].position;
    }
  });
  std::partial_sum(runs.begin(), runs.end(), runs.begin());
  run_tasks(context, workers, workers, [&](int64_t part, int) {
    const auto write = [&](auto* unique) {
      write_runs(job, sorted, slice(part), slice(part + 1), runs[part], runs[part + 1], unique);
    };
    job.ids.wide ? write(job.unique.as<int64_t>()) : write(job.unique.as<int32_t>());
  });
  return runs.back();
}

template <class Key>
int64_t with_key(const Context& context, const UniqueJob& job) {
  return job.order.present() ? sort_and_encode<Placed<Key>>(context, job)
                             : sort_and_encode<Plain<Key>>(context, job);
}

}  // namespace

int64_t unique_indices(const Context& context, ConstView ids, View unique, View counts,
                       View order) {
  const Check check("get_unique_indices");
  check.that(ids.rank() == 1, "linear_indices must be 1D, got shape {}", ids.shape());
  check.index_dtype("linear_indices", ids);
  const int64_t count = ids.size(0);
  check.that(count < std::numeric_limits<int32_t>::max(), "{} indices overflow the int32 counts",
             count);
  check.output("unique", unique, ids.dtype(), ids.shape());
  if (counts.present()) check.output("counts", counts, DType::int32, ids.shape());
  if (order.present()) check.output("order", order, DType::int32, ids.shape());
  if (count == 0) return 0;

  const Contiguous input(context, ids);
  const auto [least, greatest] = least_and_greatest(context, input.indices(), count);
  const auto key_bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(greatest) - least));
  const UniqueJob job{input.indices(), count, static_cast<uint64_t>(least), key_bits, unique,
                      counts,          order};
  const int64_t distinct =
      key_bits <= 32 ? with_key<uint32_t>(context, job) : with_key<uint64_t>(context, job);
  for (const View& view : {unique, counts}) {
    if (view.present()) zero_bytes(context, view, distinct * size_of(view.dtype()), view.bytes());
  }
  return distinct;
}

}  // namespace opsmith
