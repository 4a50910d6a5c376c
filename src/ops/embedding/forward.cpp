#include <cstring>

#include "base/scratch.h"
#include "base/tasks.h"
#include "ops/embedding/batch.h"
#include "opsmith/embedding.h"

namespace opsmith {

BoundsReport embedding_forward(const Context& context, std::span<const EmbeddingTable> tables,
                               const EmbeddingBatch& batch, View out,
                               const EmbeddingOptions& options) {
  const Check check("embedding_forward");
  embedding::check_weights(check, tables, options);
  const embedding::CheckedBatch checked(check, context, tables, batch, options);
  check.shape("out", out, checked.layout().output_shape);
  check.kernel_float("out", out);
  check.that(out.contiguous(out.rank() - 1), "out must have contiguous rows, got strides {}",
             out.strides());

  if (options.pooling == Pooling::none) {
    const Rows rows = embedding::rows_of(out);
    for (int64_t i = 0; i < checked.first_id(); ++i) {
      std::memset(rows.at(i), 0, rows.width * size_of(rows.dtype));
    }
  }

  const int64_t scale_count = options.global_decay ? checked.id_count() : 0;
  Scratch scratch(scale_count * static_cast<int64_t>(sizeof(float)));
  auto* scales = scratch.take<float>(scale_count);

  const int workers = workers_for(context, checked.cost());
  const auto pieces = checked.pieces(workers);
  const auto pool = embedding_kernels(context.isa()).pool;
  run_tasks(context, workers, std::ssize(pieces), [&](int64_t task, int) {
    const embedding::Piece& piece = pieces[task];
    const EmbeddingTable& table = tables[piece.segment->table];
    Bags bags = checked.bags(piece);
    if (options.global_decay) {
      embedding::decayed_scales(table, *options.global_decay, bags, scales);
      bags.scales = scales;
    }
    pool(embedding::rows_of(table.weights), bags, checked.output_rows(piece, out));
  });
  return checked.report();
}

}  // namespace opsmith
