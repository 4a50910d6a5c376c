#pragma once

// Random problems against float64 loops, on a context or a stream.

#include "opsmith/gpu.h"
#include "support/embedding_problem.h"

namespace opsmith::test {

inline constexpr std::array table_parts{&OwnedTable::weights, &OwnedTable::squares,
                                        &OwnedTable::momentum, &OwnedTable::row_steps};

void check_forward(const auto& executor, int seeds, Padding padding = Padding::never) {
  for (int seed = 0; seed < seeds; ++seed) {
    Random random(seed);
    Problem problem(random, 8, padding);
    problem.add_optimizer(random);
    ASSERT_EQ(embedding_output_shape(problem.views(), problem.batch(), problem.options),
              problem.output_shape);
    const Array out(random.float_dtype(), problem.output_shape);
    embedding_forward(executor, problem.views(), problem.batch(), out, problem.options);
    ASSERT_TRUE(near(out, reference_forward(problem))) << "seed " << seed;
  }
}

void check_sample_weights_gradient(const auto& executor, int seeds,
                                   Padding padding = Padding::never) {
  for (int seed = 0; seed < seeds; ++seed) {
    Random random(seed);
    Problem problem(random, 8, padding);
    const double limit = problem.add_optimizer(random).max_gradient;
    const Array gradient = random.uniform(random.float_dtype(), problem.output_shape);
    const Array out(DType::float32, problem.indices.shape());
    embedding_sample_weights_gradient(executor, problem.views(), {problem.batch(), gradient}, out,
                                      problem.options, {.max_gradient = limit});
    ASSERT_TRUE(near(out, reference_sample_weights_gradient(problem, gradient, limit)))
        << "seed " << seed;
  }
}

void check_update(const auto& executor, int seeds, Padding padding = Padding::never) {
  for (int seed = 0; seed < seeds; ++seed) {
    Random random(seed);
    Problem problem(random, seed % 10 == 0 ? 60 : 8, padding);
    const EmbeddingOptimizer optimizer = problem.add_optimizer(random);
    const Problem expected = problem.clone();
    const DType dtype = random.float_dtype();
    std::vector<Array> gradients(random.pick({1, 1, 3}));
    std::vector<BatchGradient> passes;
    for (Array& gradient : gradients) {
      gradient = random.uniform(dtype, problem.output_shape);
      passes.push_back({problem.batch(), gradient});
    }
    embedding_update(executor, passes, problem.views(), optimizer, problem.options);
    reference_update(expected, gradients, optimizer);
    for (size_t t = 0; t < problem.tables.size(); ++t) {
      for (const auto part : table_parts) {
        ASSERT_TRUE(near(problem.tables[t].*part, (expected.tables[t].*part).values(), 2))
            << "seed " << seed << ", table " << t;
      }
    }
  }
}

}  // namespace opsmith::test
