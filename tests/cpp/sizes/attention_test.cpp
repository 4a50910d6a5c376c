#include <numeric>

#include "base/arithmetic.h"
#include "opsmith/kv_cache.h"
#include "sizes/sizes.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(AttentionSizes);

/// Attends to each of `lengths` tokens, with each of `groups` queries for the one head.
void check_attention(const Context& context, DType dtype, int64_t width, int64_t block,
                     const std::set<int64_t>& lengths, const std::set<int64_t>& groups) {
  Random random(width);
  const int64_t blocks = divide_up(*lengths.rbegin(), block), most = *groups.rbegin();
  const Array keys = random.uniform(dtype, {blocks, block, 1, width}),
              values = random.uniform(dtype, keys.shape());
  const Array queries = random.uniform(DType::float32, {most, width});
  const auto q = queries.values(), k = keys.values(), v = values.values();
  std::vector<int32_t> table(blocks);
  std::iota(table.begin(), table.end(), 0);
  Outputs out(DType::float32, most * width);
  std::vector<double> sums(most * width), totals(most);
  int64_t seen = 0;
  for (const int64_t length : lengths) {
    for (; seen < length; ++seen) {
      const double* key = &k[seen * width];
      for (int64_t head = 0; head < most; ++head) {
        const double weight = std::exp(std::inner_product(key, key + width, &q[head * width], 0.0));
        totals[head] += weight;
        for (int64_t i = 0; i < width; ++i) sums[head * width + i] += weight * v[seen * width + i];
      }
    }
    for (const int64_t group : groups) {
      std::vector<double> exact(sums.end() - group * width, sums.end());
      for (int64_t i = 0; i < group * width; ++i) exact[i] /= totals[most - group + i / width];
      const Dims shape{1, group, width};
      paged_attention(context, {last_rows(queries, group).data(), DType::float32, shape}, keys,
                      values, {table.data(), {1, blocks}}, {&length, {1}}, out.next(shape), 1.0F);
      ASSERT_TRUE(out.holds(exact, 2e-5)) << name_of(dtype) << ", width " << width << ", " << length
                                          << " tokens, " << group << " queries";
    }
  }
}

// Queries go by four, two and one, tokens by four, and values in tiles of two or four vectors.
TEST_P(AttentionSizes, QueriesTokensAndWidths) {
  const SerialContext context(GetParam());
  const int64_t lanes = lanes_of(GetParam());
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    for (const int64_t width : sizes(1, 3, {lanes, 2 * lanes, 4 * lanes, 5 * lanes}))
      check_attention(context, dtype, width, 17, sizes(1, 9, {16}), sizes(1, 7, {}));
  }
}

// A run has up to 16 tokens of one block, and a part 256 tokens.
TEST_P(AttentionSizes, RunsAndParts) {
  for (const int64_t block : {1, 15, 16, 17, 256, 257}) {
    check_attention(BackwardsContext(3, GetParam()), DType::float32, lanes_of(GetParam()) + 1,
                    block, sizes(1, 0, {16, 32, 256, 512}), {1, 7});
  }
}

}  // namespace
}  // namespace opsmith::test
