#include "ops/embedding/planned_lookup.h"
#include "opsmith/embedding.h"
#include "runtime/scratch.h"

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

  const auto pool = embedding_kernels(context.isa()).pool;
  checked.for_each_piece(
      context, checked.divide(context), [&](const ops::embedding::Piece& piece, int) {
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

Plan plan_embedding_forward(const Context& context, std::span<const EmbeddingTable> tables,
                            const EmbeddingBatch& batch, View out,
                            const EmbeddingOptions& options) {
  Planner planner(context, "embedding_forward");
  ops::embedding::check_weights(planner.check(), tables, options);
  std::vector<Rows> weights;
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    planner.check().that(tables[t].padding_row == no_row || options.pooling == Pooling::none,
                         "a plan cannot leave the padding row of {} out of its bags",
                         ops::embedding::TableLabel{tables, t});
    weights.push_back(rows_of(tables[t].weights));
  }
  ops::embedding::add_lookup(
      planner, {ops::embedding::shapes_of(tables), batch, out, options},
      [weights, pool = embedding_kernels(context.isa()).pool](
          const Task&, const ops::embedding::Piece& piece, const Bags& bags, const Rows& rows) {
        pool(weights[piece.segment->table], bags, rows);
      });
  return planner.plan();
}

}  // namespace opsmith
