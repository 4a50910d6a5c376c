// Trains a table of at most 100 rows on 64-bit ids, with no PyTorch. One id comes in every batch,
// and learns its target. The others come once each, and are evicted.

#include <opsmith/dynamic_embedding.h>
#include <opsmith/error.h>

#include <array>
#include <cstdio>
#include <random>
#include <vector>

int main() try {
  const opsmith::OpenMpContext context;
  opsmith::EmbeddingOptimizer optimizer{.kind = opsmith::OptimizerKind::rowwise_adagrad,
                                        .learning_rate = 0.2};
  const std::array tables{
      opsmith::DynamicTableOptions{.name = "users", .width = 1, .max_rows = 100}};
  opsmith::DynamicEmbedding module(tables, {.optimizer = optimizer.kind});
  // Row -1 is an id that has none, which this mode skips.
  const opsmith::EmbeddingOptions options{.bounds_check = opsmith::BoundsCheck::ignore};

  std::random_device entropy;
  std::uniform_int_distribution<int64_t> any_id(INT64_MIN, INT64_MAX);
  const int64_t regular = any_id(entropy);
  const std::vector<int64_t> offsets{0, 1, 2};
  std::vector<float> errors(2);
  const opsmith::View pooled(errors.data(), {2, 1});
  for (; optimizer.step <= 300; ++optimizer.step) {
    const std::vector<int64_t> ids{regular, any_id(entropy)};
    // No row of the batch is evicted for as long as this exists.
    const opsmith::BatchRows rows =
        module.admit(context, {ids, offsets}, options, {.step = optimizer.step - 1});
    const opsmith::EmbeddingBatch batch{rows.view(), offsets};
    opsmith::embedding_forward(context, module.tables(), batch, pooled, options);
    for (float& value : errors) value -= 1;  // The gradient of half the squared error.
    const std::array gradients{opsmith::BatchGradient{batch, pooled}};
    opsmith::embedding_update(context, gradients, module.tables(), optimizer, options);
  }
  const opsmith::DynamicTableStatistics statistics = module.statistics(0);
  std::printf("%d rows, %d evictions, error %g\n", static_cast<int>(statistics.rows),
              static_cast<int>(statistics.evictions), errors[0]);
  return statistics.evictions == 201 && errors[0] * errors[0] < 1e-4F ? 0 : 1;
} catch (const opsmith::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
