// Random problems against float64 loops, and against themselves at other thread counts.

#include <cmath>

#include "support/embedding_problem.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(EmbeddingProperty);

// `roundings` is how far apart, in units of the array's own roundoff, the two may be rounded.
testing::AssertionResult near(const Array& actual, const std::vector<double>& expected,
                              double roundings = 1) {
  for (int64_t i = 0; i < actual.elements(); ++i) {
    const double size = std::abs(expected[i]);
    const double allowed = 2e-5 * (1 + size) + roundings * unit_roundoff(actual.dtype()) * size;
    if (!(std::abs(actual.get(i) - expected[i]) <= allowed)) {
      return testing::AssertionFailure()
             << "element " << i << " is " << actual.get(i) << ", not " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

constexpr std::array table_parts{&OwnedTable::weights, &OwnedTable::squares, &OwnedTable::momentum,
                                 &OwnedTable::row_steps};

TEST_P(EmbeddingProperty, ForwardMatchesFloat64) {
  for (int seed = 0; seed < 400; ++seed) {
    Random random(seed);
    Problem problem(random, 8);
    problem.add_optimizer(random);
    ASSERT_EQ(embedding_output_shape(problem.views(), problem.batch(), problem.options),
              problem.output_shape);
    const Array out(random.float_dtype(), problem.output_shape);
    embedding_forward(context_, problem.views(), problem.batch(), out, problem.options);
    ASSERT_TRUE(near(out, reference_forward(problem))) << "seed " << seed;
  }
}

TEST_P(EmbeddingProperty, SampleWeightsGradientMatchesFloat64) {
  for (int seed = 0; seed < 200; ++seed) {
    Random random(seed);
    Problem problem(random, 8);
    const double limit = problem.add_optimizer(random).max_gradient;
    const Array gradient = random.uniform(random.float_dtype(), problem.output_shape);
    const Array out(DType::float32, problem.indices.shape());
    embedding_sample_weights_gradient(context_, problem.views(), {problem.batch(), gradient}, out,
                                      problem.options, {.max_gradient = limit});
    ASSERT_TRUE(near(out, reference_sample_weights_gradient(problem, gradient, limit)))
        << "seed " << seed;
  }
}

TEST_P(EmbeddingProperty, UpdateMatchesFloat64) {
  for (int seed = 0; seed < 600; ++seed) {
    Random random(seed);
    Problem problem(random, seed % 10 == 0 ? 60 : 8);
    const EmbeddingOptimizer optimizer = problem.add_optimizer(random);
    const Problem expected = problem.clone();
    const DType dtype = random.float_dtype();
    std::vector<Array> gradients(random.pick({1, 1, 3}));
    std::vector<BatchGradient> passes;
    for (Array& gradient : gradients) {
      gradient = random.uniform(dtype, problem.output_shape);
      passes.push_back({problem.batch(), gradient});
    }
    embedding_update(context_, passes, problem.views(), optimizer, problem.options);
    reference_update(expected, gradients, optimizer);
    for (size_t t = 0; t < problem.tables.size(); ++t) {
      for (const auto part : table_parts) {
        ASSERT_TRUE(near(problem.tables[t].*part, (expected.tables[t].*part).values(), 2))
            << "seed " << seed << ", table " << t;
      }
    }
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
