#include "opsmith/attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Attention);

struct AttentionProblem {
  AttentionProblem(Random& random, int64_t trial)
      : dtype(random.float_dtype()),
        key_heads(random.integer(1, 2)),
        heads(key_heads * random.integer(1, 3)),
        queries(random.integer(1, trial % 5 == 0 ? 110 : 9)),
        keys(random.integer(0, trial % 5 == 0 ? 600 : 40)),
        width(random.integer(0, 20)),
        value_width(random.integer(1, 35)),
        query(random.uniform(dtype, {2, heads, queries, width}, -3, 3)),
        key(random.uniform(dtype, {2, key_heads, keys, width})),
        value(random.uniform(dtype, {2, key_heads, keys, value_width})),
        causal(random.one_in(3)) {
    const DType kind =
        random.pick({DType::boolean, DType::boolean, DType::float32, DType::bfloat16});
    if (random.one_in(3)) return;
    // Whole blocks of keys, and whole queries, are hidden too.
    mask = Array(kind, {queries, keys});
    const int64_t first = random.integer(0, keys / 2), end = random.integer(0, keys);
    for (int64_t i = 0; i < mask.elements(); ++i) {
      const bool seen =
          i % keys >= first && i % keys < end && i / keys % 7 != 3 && !random.one_in(4);
      if (kind == DType::boolean)
        mask.as<bool>()[i] = seen;
      else
        mask.set(i, seen ? static_cast<double>(random.integer(-3, 3)) : -INFINITY);
    }
  }

  std::vector<double> expected_row(int64_t head, int64_t row) const {
    const int64_t key_head = head / (heads / key_heads);
    std::vector<double> sums(value_width);
    double total = 0;
    for (int64_t k = 0; k < (causal ? std::min(keys, row + 1) : keys); ++k) {
      double score = 0;
      for (int64_t i = 0; i < width; ++i)
        score += query.get((head * queries + row) * width + i) *
                 key.get((key_head * keys + k) * width + i);
      double weight = std::exp(score * 0.5);
      if (mask.present()) {
        weight *= mask.dtype() == DType::boolean ? mask.as<bool>()[row * keys + k]
                                                 : std::exp(mask.get(row * keys + k));
      }
      total += weight;
      for (int64_t i = 0; i < value_width; ++i)
        sums[i] += weight * value.get((key_head * keys + k) * value_width + i);
    }
    for (double& sum : sums) sum = total == 0 ? 0 : sum / total;
    return sums;
  }

  DType dtype;
  int64_t key_heads, heads, queries, keys, width, value_width;
  Array query, key, value, mask;
  bool causal;
};

TEST_P(Attention, MatchesTheDefinitionOnAnyThreads) {
  Random random(1);
  for (int64_t trial = 0; trial < 30; ++trial) {
    const AttentionProblem p(random, trial);
    const Array out(p.dtype, {2, p.heads, p.queries, p.value_width}), again = out.clone();
    attention(context_, p.query, p.key, p.value, out, {p.mask, p.causal, 0.5F});
    attention(BackwardsContext(7, GetParam()), p.query, p.key, p.value, again,
              {p.mask, p.causal, 0.5F});
    ASSERT_TRUE(out.same_bits(again));
    for (int sample = 0; sample < 20; ++sample) {
      const int64_t head = random.integer(0, 2 * p.heads - 1),
                    row = random.integer(0, p.queries - 1);
      const std::vector<double> expected = p.expected_row(head, row);
      for (int64_t i = 0; i < p.value_width; ++i) {
        ASSERT_NEAR(out.get((head * p.queries + row) * p.value_width + i), expected[i],
                    unit_roundoff(p.dtype) + 3e-6)
            << "trial " << trial;
      }
    }
  }
}

TEST_P(Attention, ItsMemoryGrowsWithTheLengthAlone) {
  const auto bytes = [&](int64_t length) {
    const View x(nullptr, DType::float32, {1, 1, length, 64});
    return plan_attention(context_, x, x, x, x).workspace_bytes();
  };
  EXPECT_LT(bytes(1 << 16), 17 * bytes(1 << 12));
}

TEST_P(Attention, ANanReachesOnlyItsOwnQuery) {
  Random random(2);
  const Array query = random.uniform(DType::float32, {1, 1, 2, 4}), out = query.clone();
  const Array keys = random.uniform(DType::float32, {1, 1, 300, 4});
  query.set(1, NAN);
  attention(context_, query, keys, keys, out);
  for (int64_t i = 0; i < 8; ++i) EXPECT_EQ(std::isnan(out.get(i)), i < 4);
}

TEST_P(Attention, AMaskThatHidesOneScoreIsNotPassedOver) {
  constexpr int64_t queries = 50, keys = 3;
  const Array query(DType::float32, {1, 1, queries, 1}), out = query.clone();
  const Array value(DType::float32, {1, 1, keys, 1}), mask(DType::boolean, {queries, keys});
  for (int64_t row = 0; row < queries; ++row) query.set(row, 0);
  for (int64_t k = 0; k < keys; ++k) value.set(k, static_cast<double>(k));
  for (int64_t hidden = 0; hidden < mask.elements(); ++hidden) {
    for (int64_t i = 0; i < mask.elements(); ++i) mask.as<bool>()[i] = i != hidden;
    attention(context_, query, value, value, out, {mask, false, 1.0F});
    // All scores are equal, so a result is the mean of the values that its query sees.
    for (int64_t row = 0; row < queries; ++row)
      ASSERT_NEAR(out.get(row), row == hidden / keys ? (3.0 - hidden % keys) / 2 : 1, 1e-6);
  }
}

TEST_P(Attention, RotaryEmbeddingTurnsEachPairInPlace) {
  Random random(3);
  for (int trial = 0; trial < 40; ++trial) {
    const DType dtype = random.float_dtype();
    const int64_t pairs = random.integer(1, 21), width = 2 * pairs + random.integer(0, 3);
    const bool interleaved = random.one_in(2);
    const Array x = random.uniform(dtype, {3, 5, width}), out = x.clone();
    const Array cos = random.uniform(DType::float32, {5, pairs}),
                sin = random.uniform(DType::float32, {5, pairs});
    rotary_embedding(context_, out, cos, sin, out, {interleaved, 2 * pairs});
    std::vector<double> expected = x.values();
    for (int64_t i = 0; i < 15 * pairs; ++i) {
      const int64_t a = i / pairs * width + i % pairs * (interleaved ? 2 : 1);
      const int64_t b = a + (interleaved ? 1 : pairs), angle = i % (5 * pairs);
      expected[a] = x.get(a) * cos.get(angle) - x.get(b) * sin.get(angle);
      expected[b] = x.get(b) * cos.get(angle) + x.get(a) * sin.get(angle);
    }
    for (int64_t i = 0; i < x.elements(); ++i)
      ASSERT_NEAR(out.get(i), expected[i], 4 * unit_roundoff(dtype));
  }
}

}  // namespace
}  // namespace opsmith::test
