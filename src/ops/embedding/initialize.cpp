#include "ops/embedding/tables.h"
#include "opsmith/embedding.h"
#include "runtime/scratch.h"
#include "runtime/tasks.h"

namespace opsmith {

void embedding_initialize(const Context& context, View weights, double low, double high,
                          uint64_t seed, int64_t table) {
  const float range = ops::embedding::checked_range(weights, low, high);
  const EmbeddingTable only{.weights = weights};
  const ops::embedding::Tables tables(&only, 1);

  const Rows rows = rows_of(weights);
  const PhiloxKey key = table_key(seed, table, 0);
  const auto fill = embedding_kernels(context.isa()).fill_uniform;
  for_each_range(context, rows.count, rows.width * static_cast<int64_t>(sizeof(float)),
                 [&](int64_t first, int64_t last) {
                   Scratch scratch(ops::embedding::RowScratches::bytes(tables, 1));
                   fill(rows, {first, last}, static_cast<float>(low), range, key,
                        ops::embedding::RowScratches(tables, 1, scratch)[0]);
                 });
}

}  // namespace opsmith
