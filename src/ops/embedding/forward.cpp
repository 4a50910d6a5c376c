#include "ops/embedding/batch.h"
#include "opsmith/embedding.h"
#include "runtime/scratch.h"
#include "runtime/tasks.h"

namespace opsmith {

BoundsReport embedding_forward(const Context& context, std::span<const EmbeddingTable> tables,
                               const EmbeddingBatch& batch, View out,
                               const EmbeddingOptions& options) {
  const Check check("embedding_forward");
  ops::embedding::check_weights(check, tables, options);
  ops::embedding::CheckedBatch checked(check, context, ops::embedding::shapes_of(tables), batch,
                                       options);
  // Without pooling a padding row is read like any other, as in PyTorch.
  if (options.pooling != Pooling::none) checked.leave_out_padding();
  checked.prepare_output(check, out);

  const int64_t scale_count = options.global_decay ? checked.id_count() : 0;
  Scratch scratch(scale_count * static_cast<int64_t>(sizeof(float)));
  auto* scales = scratch.take<float>(scale_count);

  const int workers = workers_for(context, checked.cost());
  const auto pieces = checked.pieces(workers);
  const auto pool = embedding_kernels(context.isa()).pool;
  run_tasks(context, workers, std::ssize(pieces), [&](int64_t task, int) {
    const ops::embedding::Piece& piece = pieces[task];
    const EmbeddingTable& table = tables[piece.segment->table];
    Bags bags = checked.bags(piece);
    if (options.global_decay) {
      ops::embedding::decayed_scales(table, *options.global_decay, bags, scales);
      bags.scales = scales;
    }
    pool(rows_of(table.weights), bags, checked.output_rows(piece, out));
  });
  return checked.report();
}

}  // namespace opsmith
