#include <algorithm>

#include "ops/embedding/batch.h"
#include "opsmith/embedding.h"
#include "runtime/scratch.h"
#include "runtime/tasks.h"

namespace opsmith {

void embedding_sample_weights_gradient(const Context& context,
                                       std::span<const EmbeddingTable> tables,
                                       const BatchGradient& gradient, View out,
                                       const EmbeddingOptions& options,
                                       const SampleWeightsGradientOptions& gradient_options) {
  const Check check("embedding_sample_weights_gradient");
  ops::embedding::check_weights(check, tables, options);
  ops::embedding::check_max_gradient(check, gradient_options.max_gradient);
  ops::embedding::CheckedBatch batch(check, context, ops::embedding::shapes_of(tables),
                                     gradient.batch, options);
  batch.leave_out_padding();
  const Contiguous incoming = checked_gradient(check, context, batch, gradient.gradient);
  check.output("out", out, DType::float32, {batch.id_count()});
  batch.layout().check_feature_flags(check, gradient_options.feature_requires_grad);
  const Contiguous wanted(context, gradient_options.feature_requires_grad);

  auto* result = out.as<float>();
  std::fill_n(result, batch.first_id(), 0.0F);
  const ops::embedding::BatchDivision division = batch.divide(context);
  const int workers = division.workers;
  const int64_t scale_count = options.global_decay ? batch.id_count() : 0;
  Scratch scratch(ops::embedding::RowScratches::bytes(tables, workers) +
                  scale_count * static_cast<int64_t>(sizeof(float)));
  const ops::embedding::RowScratches row_scratches(tables, workers, scratch);
  auto* scales = scratch.take<float>(scale_count);

  const auto dot = embedding_kernels(context.isa()).dot;
  batch.for_each_piece(context, division, [&](const ops::embedding::Piece& piece, int worker) {
    Bags bags = batch.bags(piece);
    if (options.pooling == Pooling::none ||
        (wanted.present() && wanted.indices()[piece.segment->feature] == 0)) {
      std::fill_n(result + bags.start(bags.first), batch.id_count(piece), 0.0F);
      return;
    }
    const EmbeddingTable& table = tables[piece.segment->table];
    bags.scales = nullptr;
    if (options.global_decay) {
      ops::embedding::decayed_scales(table, *options.global_decay, bags, scales);
      bags.scales = scales;
    }
    dot(rows_of(table.weights), bags, batch.output_rows(piece, incoming),
        static_cast<float>(gradient_options.max_gradient), row_scratches[worker], result);
  });
  batch.restore_positions(result);
}

}  // namespace opsmith
