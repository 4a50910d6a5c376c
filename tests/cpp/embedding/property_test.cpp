// Random problems against float64 loops, and against themselves at other thread counts.

#include "embedding/properties.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(EmbeddingProperty);

TEST_P(EmbeddingProperty, ForwardMatchesFloat64) { check_forward(context_, 400); }

TEST_P(EmbeddingProperty, SampleWeightsGradientMatchesFloat64) {
  check_sample_weights_gradient(context_, 200);
}

TEST_P(EmbeddingProperty, UpdateMatchesFloat64) { check_update(context_, 600); }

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
