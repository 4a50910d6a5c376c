#include "opsmith/kv_cache.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(KvCache);

TEST_P(KvCache, CopiesWholeBlocksAndNothingElse) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const int64_t width = random.integer(1, 30) * (size > 100 ? 1001 : 1);
    const Array keys = random.uniform(random.float_dtype(), {6, width}), before = keys.clone();
    const Array values = random.uniform(DType::int8, {6, 3}, -100, 100);
    block_copy(context, keys, values, Array(random.index_dtype(), std::vector{4, 0}),
               Array(DType::int32, std::vector{1, 5, 2}), Array(DType::int64, std::vector{2, 3}));
    const int64_t origins[] = {0, 4, 0, 3, 4, 4};
    for (int64_t i = 0; i < keys.elements(); ++i)
      ASSERT_EQ(keys.get(i), before.get(origins[i / width] * width + i % width));
    ASSERT_EQ(values.get(17), values.get(14));
  });
}

TEST_P(KvCache, AttentionMatchesFloat64AndIgnoresTheThreadCount) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const int64_t length = size > 100 ? 700 : size, block = random.pick({1, 5, 16, 40});
    const int64_t heads = random.integer(1, 3), group = random.integer(1, 9);
    const int64_t width = random.integer(1, 140), blocks = (length + block - 1) / block;
    const DType dtype = random.float_dtype();
    const Array keys = random.uniform(dtype, {length, heads, width});
    const Array values = random.uniform(dtype, keys.shape());
    const Array key_cache(dtype, {blocks, block, heads, width}), value_cache = key_cache.clone();
    const Array table(random.index_dtype(), {1, blocks}), slots(DType::int64, {length});
    for (int64_t i = 0; i < blocks; ++i) table.set(i, static_cast<double>(blocks - 1 - i));
    for (int64_t t = 0; t < length; ++t) {
      const int64_t slot = (blocks - 1 - t / block) * block + t % block;
      slots.set(t, static_cast<double>(slot));
    }
    write_kv_cache(context, keys, values, key_cache, value_cache, slots);

    const Array query = random.uniform(random.float_dtype(), {1, heads * group, width});
    const Array out(DType::float32, query.shape()), again = out.clone();
    const Array lengths(DType::int32, std::vector{length});
    paged_attention(context, query, key_cache, value_cache, table, lengths, out, 1.0F);
    paged_attention(SerialContext(context.isa()), query, key_cache, value_cache, table, lengths,
                    again, 1.0F);
    ASSERT_TRUE(out.same_bits(again));

    const auto q = query.values(), k = keys.values(), v = values.values();
    for (int64_t head = 0; head < heads * group; ++head) {
      std::vector<double> sums(width);
      double total = 0;
      for (int64_t t = 0; t < length; ++t) {
        const int64_t row = (t * heads + head / group) * width;
        const double weight =
            std::exp(std::inner_product(&k[row], &k[row] + width, &q[head * width], 0.0));
        total += weight;
        for (int64_t i = 0; i < width; ++i) sums[i] += weight * v[row + i];
      }
      for (int64_t i = 0; i < width; ++i)
        ASSERT_NEAR(out.get(head * width + i), length == 0 ? 0 : sums[i] / total, 2e-5);
    }
  });
}

// With scores of x and 0 on values of 1 and 0, the result is e^x / (1 + e^x).
TEST_P(KvCache, WeightsAreAccurateDownToUnderflow) {
  constexpr int64_t count = 20'000;
  const Array cache(DType::float32, {1, 2, 1, 1}), out(DType::float32, {1, count, 1});
  cache.set(0, 1);
  cache.set(1, 0);
  const Array query = Random(0).uniform(DType::float32, out.shape(), -110, 0);
  query.set(0, -INFINITY);
  const std::vector<int32_t> first{0}, length{2};
  paged_attention(context_, query, cache, cache, {first.data(), {1, 1}}, length, out);
  EXPECT_TRUE(std::isnan(out.get(0)));
  for (int64_t i = 1; i < count; ++i) {
    const double exact = 1 / (1 + std::exp(-query.get(i)));
    ASSERT_NEAR(out.get(i), exact, exact * 0x1p-21 + 0x1p-125) << query.get(i);
  }
}

}  // namespace
}  // namespace opsmith::test
