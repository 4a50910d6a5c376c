// Trains one table, with no PyTorch, until three bags pool to their targets.

#include <opsmith/embedding.h>
#include <opsmith/error.h>

#include <array>
#include <cstdio>
#include <vector>

int main() try {
  constexpr int64_t rows = 1000;
  constexpr int64_t width = 4;
  constexpr int64_t samples = 3;
  const opsmith::OpenMpContext context;

  std::vector<float> weights(rows * width);
  std::vector<float> squares(rows);
  const std::array tables{opsmith::EmbeddingTable{
      .weights = {weights.data(), {rows, width}}, .squares = squares, .name = "words"}};
  opsmith::embedding_initialize(context, tables[0].weights, -0.1, 0.1, /*seed=*/1);

  const std::vector<int64_t> ids{7, 42, 42, 500, 999};
  const std::vector<int64_t> offsets{0, 2, 3, 5};
  const opsmith::EmbeddingBatch batch{.indices = ids, .offsets = offsets};
  const std::vector<float> target{1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0};

  std::vector<float> values(target.size());
  const opsmith::View pooled(values.data(), {samples, width});
  opsmith::EmbeddingOptimizer optimizer{.kind = opsmith::OptimizerKind::rowwise_adagrad,
                                        .learning_rate = 0.2};
  float loss = 0;
  for (; optimizer.step <= 200; ++optimizer.step) {
    opsmith::embedding_forward(context, tables, batch, pooled);
    loss = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] -= target[i];  // The gradient of half the squared error.
      loss += values[i] * values[i] / 2;
    }
    const std::array gradients{opsmith::BatchGradient{batch, pooled}};
    opsmith::embedding_update(context, gradients, tables, optimizer);
  }
  std::printf("loss after 200 steps: %g\n", loss);
  return loss < 1e-4F ? 0 : 1;
} catch (const opsmith::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
