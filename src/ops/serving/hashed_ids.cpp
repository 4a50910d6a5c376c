#include "ops/serving/hashed_ids.h"

#include <span>

#include "base/check.h"
#include "ops/common/contiguous.h"
#include "opsmith/serving.h"

namespace opsmith {
namespace ops::serving {
namespace {

constexpr int64_t ids_ahead = 24;

/// Returns false if some id would lie too far from its home.
bool place_ids(const Check& check, IndexArray ids, int64_t count, const IdSearch& search,
               IdBucket* buckets) {
  std::fill_n(buckets, search.buckets, IdBucket{{}, {no_row, no_row, no_row, no_row}});
  buckets[0].ids[0] = static_cast<int64_t>(search.seed);
  for (int64_t row = 0; row < count; ++row) {
    __builtin_prefetch(buckets + search.home(ids[std::min(row + ids_ahead, count - 1)]));
    int64_t number = search.home(ids[row]);
    std::optional<int64_t> earlier;
    for (int64_t tried = 1; !(earlier = buckets[number].row_of(ids[row])); ++tried) {
      if (tried == IdSearch::most_buckets) return false;
      number = search.next(number);
    }
    check.that(*earlier == no_row, "id {} is given twice, for rows {} and {}", ids[row], *earlier,
               row);
    IdBucket& bucket = buckets[number];
    const auto slot = std::ranges::find(bucket.rows, no_row) - bucket.rows;
    bucket.ids[slot] = ids[row];
    bucket.rows[slot] = row;
  }
  return true;
}

}  // namespace

void find_hashed_ids(const Rows& buckets, IndexArray ids, int64_t begin, int64_t end,
                     int64_t* rows) {
  const IdSearch search{buckets.count, read_unaligned<uint64_t>(buckets.data)};
  for (int64_t ahead = begin, i = begin; i < end; ++i) {
    for (; ahead < std::min(i + ids_ahead, end); ++ahead)
      __builtin_prefetch(buckets.at(search.home(ids[ahead])));
    std::optional<int64_t> row;
    for (int64_t tried = 0, number = search.home(ids[i]); !row && tried < IdSearch::most_buckets;
         ++tried, number = search.next(number))
      row = read_unaligned<IdBucket>(buckets.at(number)).row_of(ids[i]);
    rows[i] = row.value_or(no_row);
  }
}

}  // namespace ops::serving

// With 70% of the slots in use, a search reads 1.2 buckets for an id that has a row.
Dims hashed_ids_shape(int64_t id_count) {
  using ops::serving::IdBucket;
  Check("hash_ids")
      .that(id_count >= 0 && id_count <= UINT32_MAX,
            "a table can have up to 2^32 - 1 raw ids, got {}", id_count);
  return {2 + id_count * 10 / (7 * IdBucket::slots), IdBucket::words};
}

void hash_ids(const Context& context, ConstView ids, View out) {
  const Check check("hash_ids");
  check.index_vector("ids", ids);
  check.output("out", out, DType::int64, hashed_ids_shape(ids.size(0)));
  const Contiguous given(context, ids);
  // The seed depends on all the ids, so that whoever supplies some cannot aim them at one bucket.
  ops::serving::IdSearch search{out.size(0), 0};
  for (int64_t i = 0; i < ids.size(0); ++i) search.seed += mix64(given.indices()[i]);
  while (!ops::serving::place_ids(check, given.indices(), ids.size(0), search,
                                  out.as<ops::serving::IdBucket>()))
    search.seed = mix64(search.seed + 1);
}

}  // namespace opsmith
