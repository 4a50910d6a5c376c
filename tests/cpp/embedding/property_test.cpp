// Random problems against float64 loops, and against themselves at other thread counts.

#include "embedding/properties.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(EmbeddingProperty);

TEST_P(EmbeddingProperty, ForwardMatchesFloat64) { check_forward(context_, 400); }

TEST_P(EmbeddingProperty, SampleWeightsGradientMatchesFloat64) {
  check_sample_weights_gradient(context_, 200);
}

TEST_P(EmbeddingProperty, UpdateMatchesFloat64) { check_update(context_, 900); }

TEST_P(EmbeddingProperty, PaddingIsLeftOut) {
  check_forward(context_, 100, Padding::sometimes);
  check_sample_weights_gradient(context_, 100, Padding::sometimes);
  check_update(context_, 100, Padding::sometimes);
}

TEST_P(EmbeddingProperty, RowGradientsMatchFloat64) {
  for (int seed = 0; seed < 100; ++seed) {
    Random random(seed);
    const Problem problem(random, seed % 10 == 0 ? 600 : 8, Padding::sometimes);
    const std::vector gradients(random.pick({1, 2}),
                                random.uniform(random.float_dtype(), problem.output_shape));
    const std::vector<BatchGradient> passes(gradients.size(), {problem.batch(), gradients[0]});
    const std::vector<int64_t> frozen(random.pick({0, 0, 1}), 0);
    const RowGradientOptions options{random.pick({0.5, 2.0}), frozen};
    const RowGradients found =
        embedding_row_gradients(context_, passes, problem.views(), problem.options, options);

    std::vector<int64_t> counts(problem.tables.size()), rows;
    const auto* values = found.values.data<float>();
    const auto expected = reference_row_gradients(problem, gradients, options.max_gradient);
    for (const auto& [place, sums] : expected) {
      if (place.first == 0 && !frozen.empty()) continue;
      ++counts[place.first];
      rows.push_back(place.second);
      ASSERT_LE(rows.size(), found.rows.size()) << "seed " << seed;
      for (const double sum : sums) ASSERT_NEAR(*values++, sum, 1e-3) << "seed " << seed;
    }
    ASSERT_EQ(found.counts, counts) << "seed " << seed;
    ASSERT_EQ(found.rows, rows) << "seed " << seed;
  }
}

// Rows 0 and 2 occur thousands of times, so their gradients are summed in chunks.
TEST_P(EmbeddingProperty, HotRowsAreSummedExactlyOnce) {
  Random random(1);
  const int64_t count = 9000, width = 37;
  std::vector<int64_t> ids(count);
  for (int64_t& id : ids) id = random.one_in(5) ? random.integer(3, 40) : random.pick({0, 0, 2});
  const Array indices(DType::int64, ids);
  const Array offsets(DType::int64, offsets_of(std::vector<int64_t>(count, 1)));
  // Sums of small integers are exact in any order.
  const Array gradient(DType::float32, Dims{count, width});
  std::vector<double> expected(41 * width);
  for (int64_t i = 0; i < count * width; ++i) {
    gradient.set(i, static_cast<double>(random.integer(-9, 9)));
    expected[ids[i / width] * width + i % width] -= gradient.get(i);
  }
  const BatchGradient pass{{indices, offsets}, gradient};
  for (const int threads : {1, 3, 64}) {
    const Array weights = random.uniform(DType::float32, {41, width}, 0, 0);
    const EmbeddingTable table{weights};
    embedding_update(BackwardsContext(threads, GetParam()), {&pass, 1}, {&table, 1},
                     {.learning_rate = 1});
    ASSERT_HOLDS(weights, expected) << threads << " threads";
  }
}

TEST_P(EmbeddingProperty, BitsDoNotDependOnThreads) {
  for (int seed = 0; seed < 16; ++seed) {
    Random random(seed);
    // The first are large enough for several threads to sort one table.
    Problem start(random, seed < 4 ? 6000 : 400);
    const EmbeddingOptimizer optimizer = start.add_optimizer(random);
    const Array gradient = random.uniform(DType::float32, start.output_shape);
    const auto run = [&](const Context& context) {
      const Problem problem = start.clone();
      const BatchGradient pass{problem.batch(), gradient};
      std::vector results{Array(DType::float32, problem.output_shape),
                          Array(DType::float32, problem.indices.shape())};
      embedding_forward(context, problem.views(), pass.batch, results[0], problem.options);
      embedding_sample_weights_gradient(context, problem.views(), pass, results[1],
                                        problem.options);
      embedding_update(context, {&pass, 1}, problem.views(), optimizer, problem.options);
      for (const OwnedTable& table : problem.tables) {
        for (const auto part : table_parts) results.push_back(table.*part);
      }
      return results;
    };
    const auto alone = run(OpenMpContext(1, GetParam()));
    for (const auto& shared :
         {run(OpenMpContext(3, GetParam())), run(BackwardsContext(64, GetParam()))}) {
      ASSERT_TRUE(std::ranges::equal(alone, shared, &Array::same_bits)) << "seed " << seed;
    }
  }
}

}  // namespace
}  // namespace opsmith::test
