// The sparse operators against plain loops, on buffers that end at a guard page.

#include <algorithm>
#include <numeric>

#include "ops/sparse/bucket_rule.h"
#include "opsmith/sparse.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Sparse);

using Ints = std::vector<int64_t>;

Ints iota(int64_t count) {
  Ints values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

TEST_P(Sparse, Sums) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    Ints values = random.integers(9 * size, 1000);
    if (size > 0 && random.one_in(3)) values[random.integer(0, size)] = -5;
    const Ints sums = offsets_of(values);
    const Array input(random.index_dtype(), values);
    const Array complete(input.dtype(), Dims{9 * size + 1});
    cumulative_sum(context, input, Scan::complete, complete);
    ASSERT_HOLDS(complete, sums);

    Ints segments = random.integers(random.integer(1, 9), 3 * size);
    std::ranges::sort(segments);
    Ints expected;
    for (size_t s = 1; s < segments.size(); ++s)
      expected.push_back(sums[3 * segments[s]] - sums[3 * segments[s - 1]]);
    const Array out(input.dtype(), Dims{std::ssize(expected)});
    segment_sum_csr(context, 3, Array(random.index_dtype(), segments), input, out);
    ASSERT_HOLDS(out, expected);
  });
}

TEST_P(Sparse, PermutingSegments) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const Ints lengths = random.integers(size + 1, random.pick({1, 6, 50}));
    const Ints starts = offsets_of(lengths);
    const Ints permute = random.integers(size, size);
    Ints new_lengths, sources, ramps, uses(starts.back());
    for (const int64_t s : permute) {
      new_lengths.push_back(lengths[s]);
      for (int64_t j = 0; j < lengths[s]; ++j) {
        sources.push_back(starts[s] + j);
        ramps.push_back(j);
        ++uses[starts[s] + j];
      }
    }
    const Array order(random.index_dtype(), permute);
    const Array given(random.index_dtype(), lengths);
    const SegmentPermutation permutation(context, order, given, starts.back());
    const Dims shape{permutation.output_size()};
    const Array moved_lengths(given.dtype(), Dims{size});
    permutation.move_lengths(context, moved_lengths);
    ASSERT_HOLDS(moved_lengths, new_lengths);
    const Array out(random.index_dtype(), shape);
    permutation.move(context, Array(out.dtype(), iota(starts.back())), out);
    ASSERT_HOLDS(out, sources);

    const Array gradient(random.float_dtype(), Dims{starts.back()});
    permutation.move_back(context, random.uniform(gradient.dtype(), shape, 1, 1), gradient);
    ASSERT_HOLDS(gradient, uses);

    const Array new_starts(out.dtype(), offsets_of(new_lengths));
    offsets_range(context, new_starts, out);
    ASSERT_HOLDS(out, ramps);
    expand_into_jagged_permute(context, order, Array(out.dtype(), starts), new_starts, out);
    ASSERT_HOLDS(out, sources);
  });
}

TEST_P(Sparse, InvertingAndDeduplicating) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const int64_t count = 7 * size;
    const Ints ids = random.integers(count, random.pick<int64_t>({0, 3, 50'000, int64_t{1} << 50}));
    Ints order = iota(count), inverse(count), unique, counts;
    std::ranges::sort(order, {}, [&](int64_t i) { return std::pair(ids[i], i); });
    for (int64_t i = 0; i < count; ++i) {
      inverse[order[i]] = i;
      if (unique.empty() || unique.back() != ids[order[i]])
        counts.push_back(0), unique.push_back(ids[order[i]]);
      ++counts.back();
    }
    const Array found(DType::int64, Dims{count}), times(DType::int32, Dims{count}),
        sorted(DType::int32, Dims{count});
    ASSERT_EQ(unique_indices(context, Array(DType::int64, ids), found, times, sorted),
              std::ssize(unique));
    unique.resize(count), counts.resize(count);
    ASSERT_HOLDS(found, unique);
    ASSERT_HOLDS(times, counts);
    ASSERT_HOLDS(sorted, order);

    const Array permute(random.index_dtype(), order), out(permute.dtype(), Dims{count});
    invert_permute(context, permute, out);
    ASSERT_HOLDS(out, inverse);
    if (count == 0) return;
    permute.set(inverse[count - 1],
                static_cast<double>(random.pick<int64_t>({-1, 0, count - 2, count})));
    EXPECT_REFUSED(invert_permute(context, permute, out), "permute[");
  });
}

TEST(Bucketing, NoBagsTakeNoTimeAndRanksHaveALimit) {
  const Array none(DType::int64, Dims{0});
  const Ints block_sizes{5};
  const auto bucketize = [&](int64_t ranks) {
    block_bucketize(SerialContext(), none, none, {}, {ranks, block_sizes}, {none, none});
  };
  bucketize(INT32_MAX);
  EXPECT_REFUSED(bucketize(INT64_MAX), "my_size must be at most 2147483647");
}

TEST_P(Sparse, Bucketing) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const int64_t ranks = random.integer(1, 9);
    const Ints block_sizes = random.integers(2, 100), lengths = random.integers(2 * size, 5);
    const Ints starts = offsets_of(lengths), ids = random.integers(starts.back(), 600);
    Ints new_lengths(ranks * 2 * size), new_ids, sources;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      for (int64_t bag = 0; bag < 2 * size; ++bag) {
        const int64_t block = block_sizes[bag / size];
        for (int64_t i = starts[bag]; i < starts[bag + 1]; ++i) {
          const bool inside = ids[i] < block * ranks;
          if (rank != (inside ? ids[i] / block : ids[i] % ranks)) continue;
          ++new_lengths[rank * 2 * size + bag];
          new_ids.push_back(inside ? ids[i] % block : ids[i] / ranks);
          sources.push_back(i);
        }
      }
    }
    const Array out_lengths(random.index_dtype(), Dims{std::ssize(new_lengths)});
    const Array out_ids(random.index_dtype(), Dims{starts.back()}),
        weights(DType::float64, out_ids.shape());
    block_bucketize(context, Array(out_lengths.dtype(), lengths), Array(out_ids.dtype(), ids),
                    Array(DType::float64, iota(starts.back())), {ranks, block_sizes},
                    {out_lengths, out_ids, weights});
    ASSERT_HOLDS(out_lengths, new_lengths);
    ASSERT_HOLDS(out_ids, new_ids);
    ASSERT_HOLDS(weights, sources);
  });
}

TEST(Divisor, IsExactBesideEveryMultiple) {
  Random random(1);
  for (int trial = 0; trial < 100'000; ++trial) {
    const uint64_t divisor = random.integer(1, int64_t{1} << random.integer(0, 33));
    const uint64_t multiple = random.integer(0, int64_t{1} << 32) / divisor * divisor;
    for (const uint64_t x : {multiple - 1, multiple, (uint64_t{1} << 31) - 1}) {
      ASSERT_EQ(ops::sparse::Divisor(divisor).quotient(x), x / divisor) << x << " / " << divisor;
    }
  }
}

}  // namespace
}  // namespace opsmith::test
