// Stochastic rounding and initialisation.

#include <cmath>
#include <numeric>

#include "opsmith/embedding.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(EmbeddingRandom);

constexpr int64_t rows = 1000;
constexpr int64_t width = 37;

// A table of `start` after `change` is added to every weight.
Array nudged(const Context& context, DType dtype, double start, double change, uint64_t seed = 1,
             int64_t step = 1) {
  Random random(0);
  const Array weights = random.uniform(dtype, {rows, width}, start, start);
  const Array gradient = random.uniform(DType::float32, {rows, width}, 1, 1);
  std::vector<int64_t> ids(rows);
  std::iota(ids.begin(), ids.end(), 0);
  const std::vector<int64_t> offsets{0, rows};
  const BatchGradient pass{{ids, offsets}, gradient};
  const EmbeddingTable table{weights};
  embedding_update(context, {&pass, 1}, {&table, 1},
                   {.learning_rate = -change, .seed = seed, .step = step},
                   {.pooling = Pooling::none});
  return weights;
}

TEST_P(EmbeddingRandom, RoundingPicksANeighbourWithoutBias) {
  struct Case {
    DType dtype;
    double start, spacing;
  };
  for (const Case& c : {Case{DType::float16, 1, 0x1p-10}, Case{DType::float16, -0.75, -0x1p-11},
                        Case{DType::float16, 0x1p-20, 0x1p-24}, Case{DType::float16, 0, -0x1p-24},
                        Case{DType::bfloat16, 1, 0x1p-7}, Case{DType::bfloat16, -96, -0.5}}) {
    for (const double share : {0.0, 0x1p-9, 0.25, 0.875}) {
      const Array result = nudged(context_, c.dtype, c.start, share * c.spacing);
      double moved = 0;
      double moved_with_neighbour = 0;
      for (int64_t i = 0; i < result.elements(); ++i) {
        if (result.get(i) == c.start) continue;
        ASSERT_EQ(result.get(i), c.start + c.spacing);
        ++moved;
        moved_with_neighbour += i > 0 && result.get(i - 1) != c.start ? 1 : 0;
      }
      const auto count = static_cast<double>(result.elements());
      EXPECT_NEAR(moved, share * count, 5 * std::sqrt(count * share * (1 - share)));
      EXPECT_NEAR(moved_with_neighbour / count, share * share, 0.015);
    }
  }
}

TEST_P(EmbeddingRandom, RoundingDependsOnSeedAndStepButNotOnTheLevel) {
  const Array usual = nudged(context_, DType::float16, 1, 0x1p-11);
  EXPECT_TRUE(usual.same_bits(
      nudged(OpenMpContext(1, available_isas().back()), DType::float16, 1, 0x1p-11)));
  EXPECT_FALSE(usual.same_bits(nudged(context_, DType::float16, 1, 0x1p-11, 2, 1)));
  EXPECT_FALSE(usual.same_bits(nudged(context_, DType::float16, 1, 0x1p-11, 1, 2)));
}

TEST_P(EmbeddingRandom, RoundingKeepsInfinityAndNan) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    for (const double value : nudged(context_, dtype, 1, 1e39).values()) ASSERT_EQ(value, INFINITY);
    for (const double value : nudged(context_, dtype, NAN, 1).values())
      ASSERT_TRUE(std::isnan(value));
  }
}

TEST_P(EmbeddingRandom, AdamsBfloat16MomentsRoundWithoutBiasAndIndependently) {
  Random random(0);
  const auto ones = [&](DType dtype) { return random.uniform(dtype, {rows, width}, 1, 1); };
  const Array squares = ones(DType::bfloat16), momentum = ones(DType::bfloat16);
  const Array weights = ones(DType::float32);
  const Array gradient = random.uniform(DType::float32, {rows, width}, 0, 0);
  std::vector<int64_t> ids(rows);
  std::iota(ids.begin(), ids.end(), 0);
  const std::vector<int64_t> offsets{0, rows};
  const BatchGradient pass{{ids, offsets}, gradient};
  const EmbeddingTable table{weights, squares, momentum};
  // Each moment falls by a quarter of its last place, which rounding to nearest would undo.
  embedding_update(context_, {&pass, 1}, {&table, 1},
                   {.kind = OptimizerKind::adam, .beta1 = 1 - 0x1p-10, .beta2 = 1 - 0x1p-10},
                   {.pooling = Pooling::none});
  std::array<double, 4> shares{};
  for (int64_t i = 0; i < squares.elements(); ++i) {
    shares[(squares.get(i) < 1 ? 2 : 0) + (momentum.get(i) < 1 ? 1 : 0)] += 1.0 / (rows * width);
  }
  EXPECT_NEAR(shares[1], 3.0 / 16, 0.01);
  EXPECT_NEAR(shares[2], 3.0 / 16, 0.01);
  EXPECT_NEAR(shares[3], 1.0 / 16, 0.01);
}

TEST_P(EmbeddingRandom, InitialValuesAreUniformAndDependOnlyOnTheirPlace) {
  const Array large(DType::float32, Dims{rows, 300});
  const Array small(DType::float32, Dims{50, 3});
  embedding_initialize(context_, large, -1, 3, 5, 2);
  embedding_initialize(OpenMpContext(1, available_isas().back()), small, -1, 3, 5, 2);
  for (int64_t i = 0; i < small.elements(); ++i)
    ASSERT_EQ(small.get(i), large.get(i / 3 * 300 + i % 3));

  std::vector<double> tenths(10);
  for (const double value : large.values())
    ++tenths.at(static_cast<size_t>(std::floor((value + 1) * 2.5)));
  for (const double count : tenths) EXPECT_NEAR(count, 30'000, 5 * std::sqrt(27'000));

  const Array other_table = small.clone();
  embedding_initialize(context_, other_table, -1, 3, 5, 3);
  EXPECT_FALSE(other_table.same_bits(small));
}

}  // namespace
}  // namespace opsmith::test
