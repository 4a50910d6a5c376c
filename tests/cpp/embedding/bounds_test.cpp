#include "opsmith/embedding.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

using Ids = std::vector<int64_t>;

class EmbeddingBounds : public testing::Test {
 protected:
  std::vector<float> lookup(const Ids& ids, const Ids& offsets, const EmbeddingOptions& options) {
    const EmbeddingBatch batch{ids, offsets};
    const Dims shape = embedding_output_shape({&table_, 1}, batch, options);
    std::vector<float> out(shape.product(), -7);
    report_ = embedding_forward(context_, {&table_, 1}, batch, {out.data(), shape}, options);
    return out;
  }

  OpenMpContext context_;
  std::vector<float> weights_{1, 10, 100};
  EmbeddingTable table_{.weights = {weights_.data(), {3, 1}}, .name = "user"};
  BoundsReport report_;
};

TEST_F(EmbeddingBounds, FatalNamesTableSampleAndId) {
  EXPECT_REFUSED(lookup({0, 1, 3}, {0, 2, 3}, {}),
                 "embedding_forward: id 3 at indices[2] (feature 0, sample 1) is outside the 3 "
                 "rows of table 'user'");
  EXPECT_REFUSED(lookup({-1}, {0, 1}, {}), "id -1");
  EXPECT_REFUSED(lookup({INT64_MIN}, {0, 1}, {}), "id -9223372036854775808");
  EXPECT_REFUSED(lookup({0, 1}, {0, 2, 1, 2}, {}), "offsets[1] is 2 and the next is 1");
  EXPECT_REFUSED(lookup({0, 1}, {0, INT64_MIN, 2}, {}), "offsets must ascend");
  EXPECT_REFUSED(lookup({0, 1}, {0, 1}, {}), "the last offset is 1, but there are 2 ids");
}

TEST_F(EmbeddingBounds, WarningRepairsAndCounts) {
  const EmbeddingOptions options{.bounds_check = BoundsCheck::warning};
  EXPECT_EQ(lookup({INT64_MAX, -1, 2, 1}, {-4, 3, 2, 9}, options),
            (std::vector<float>{101, 0, 10}));
  EXPECT_EQ(report_.violations, 4);
  EXPECT_EQ(report_.first, "embedding_forward: the last offset is 9, but there are 4 ids");
}

TEST_F(EmbeddingBounds, IdsBeforeTheFirstBagAreNotRead) {
  EXPECT_EQ(lookup({99, 2}, {1, 2}, {.pooling = Pooling::none}), (std::vector<float>{0, 100}));
}

TEST_F(EmbeddingBounds, AnEmptyTableHasNoRowToRepairTo) {
  table_.weights = View(nullptr, DType::float32, {0, 1});
  EXPECT_EQ(lookup({0, 5}, {0, 2}, {.bounds_check = BoundsCheck::ignore}), std::vector<float>{0});
}

TEST_F(EmbeddingBounds, ARefusedUpdateChangesNothing) {
  const Ids good{0, 1}, bad{2, 3}, offsets{0, 2};
  const float one = 1;
  const std::vector<BatchGradient> passes{{{good, offsets}, {&one, {1, 1}}},
                                          {{bad, offsets}, {&one, {1, 1}}}};
  EXPECT_REFUSED(embedding_update(context_, passes, {&table_, 1}, {}), "id 3");
  const auto refused = [&](const EmbeddingOptimizer& optimizer) {
    embedding_update(context_, {passes.data(), 1}, {&table_, 1}, optimizer);
  };
  EXPECT_REFUSED(refused({.kind = OptimizerKind::adagrad}), "table 'user' needs squares");
  EXPECT_REFUSED(refused({.max_norm = 1}), "sgd has no max_norm");
  EXPECT_REFUSED(refused({.weight_decay = 1}), "sgd has no weight_decay");
  EXPECT_EQ(weights_, (std::vector<float>{1, 10, 100}));
}

TEST_F(EmbeddingBounds, CheckIndicesRepairsInPlaceAndKeepsMinusOne) {
  const Ids rows{3, 5};
  std::vector<int32_t> ids{4, -1, 4, -2, 5};
  Ids offsets{0, 2, 7};
  EXPECT_REFUSED(bounds_check_indices(context_, rows, ids, offsets), "the last offset is 7");
  EXPECT_EQ(offsets.back(), 7);
  EXPECT_EQ(bounds_check_indices(context_, rows, ids, offsets, BoundsCheck::warning).violations, 4);
  EXPECT_EQ(ids, (std::vector{0, -1, 4, 0, 0}));
  EXPECT_EQ(offsets, (Ids{0, 2, 5}));
  EXPECT_EQ(bounds_check_indices(context_, rows, ids, offsets).violations, 0);
}

}  // namespace
}  // namespace opsmith::test
