// The operators that read float tables on a GPU.

#include "ops/embedding/gpu_batch.h"
#include "opsmith/gpu.h"

namespace opsmith {
namespace ops::embedding {
namespace {

std::vector<EncodedTable> encoded_tables(Tables tables) {
  std::vector<EncodedTable> described;
  described.reserve(tables.size());
  for (const EmbeddingTable& table : tables) {
    const DType dtype = table.weights.dtype();
    const gpu::Encoding encoding = dtype == DType::float32   ? gpu::Encoding::float32
                                   : dtype == DType::float16 ? gpu::Encoding::float16
                                                             : gpu::Encoding::bfloat16;
    described.push_back(
        {{rows_of(table.weights), {}, {}}, encoding, dtype == DType::float32 ? 32 : 16});
  }
  return described;
}

gpu::Decay send_decay(gpu::Call& call, Tables tables, const EmbeddingOptions& options) {
  if (!options.global_decay) return {};
  call.refuse_capture("step count for the global decay");
  std::vector<RowSteps> steps;
  for (const EmbeddingTable& table : tables) steps.push_back({rows_of(table.row_steps)});
  return {call.send(steps), *options.global_decay};
}

}  // namespace
}  // namespace ops::embedding

BoundsReport embedding_forward(const gpu::Stream& stream, std::span<const EmbeddingTable> tables,
                               const EmbeddingBatch& batch, View out,
                               const EmbeddingOptions& options) {
  constexpr const char* name = "embedding_forward";
  const Check check(name);
  ops::embedding::check_weights(check, tables, options);
  const ops::embedding::Shapes shapes = ops::embedding::shapes_of(tables);
  const ops::embedding::Layout layout(check, shapes, batch, options);
  layout.check_output(check, out);

  const bool reports = options.bounds_check != BoundsCheck::ignore;
  gpu::Call call(name, stream, reports ? gpu::FaultReaders::host : gpu::FaultReaders::nobody);
  const gpu::Decay decay = ops::embedding::send_decay(call, tables, options);
  ops::embedding::SentBatch sent(call, shapes, layout, batch, out, options);
  if (options.global_decay) {
    auto* weights = call.scratch<float>(sent.batch.id_count);
    call.launch("embedding", "decay_weights", {sent.batch.id_count},
                gpu::DecayWeights{sent.with_segments(), decay, weights});
    sent.batch.sample_weights = weights;
  }
  launch_lookup(call, sent, ops::embedding::encoded_tables(tables));
  return call.read_faults(ops::embedding::labels_of(shapes));
}

void embedding_sample_weights_gradient(const gpu::Stream& stream,
                                       std::span<const EmbeddingTable> tables,
                                       const BatchGradient& gradient, View out,
                                       const EmbeddingOptions& options,
                                       const SampleWeightsGradientOptions& gradient_options) {
  constexpr const char* name = "embedding_sample_weights_gradient";
  const Check check(name);
  ops::embedding::check_weights(check, tables, options);
  ops::embedding::check_max_gradient(check, gradient_options.max_gradient);
  const ops::embedding::Shapes shapes = ops::embedding::shapes_of(tables);
  const ops::embedding::Layout layout(check, shapes, gradient.batch, options);
  layout.check_gradient(check, gradient.gradient);
  check.output("out", out, DType::float32, gradient.batch.indices.shape());
  layout.check_feature_flags(check, gradient_options.feature_requires_grad);

  const bool reports = options.bounds_check == BoundsCheck::fatal;
  gpu::Call call(name, stream, reports ? gpu::FaultReaders::host : gpu::FaultReaders::nobody);
  const ConstView incoming = call.contiguous(gradient.gradient, gradient.gradient.rank() - 1);
  std::vector<Rows> rows;
  for (const EmbeddingTable& table : tables) rows.push_back(rows_of(table.weights));
  const Rows* sent_tables = call.send(rows);
  const gpu::Decay decay = ops::embedding::send_decay(call, tables, options);
  ops::embedding::SentBatch sent(call, shapes, layout, gradient.batch, incoming,
                                 ops::embedding::for_backward(options));
  const gpu::SampleWeightsGradient task{
      .batch = sent.with_segments(),
      .tables = sent_tables,
      .decay = decay,
      .feature_flags = call.indices(gradient_options.feature_requires_grad),
      .max_gradient = static_cast<float>(gradient_options.max_gradient),
      .group_shift = ops::embedding::trained_group_shift(tables),
      .out = out.as<float>()};
  call.launch("embedding", "sample_weights_gradient", {task.batch.id_count << task.group_shift},
              task);
  call.read_faults(ops::embedding::labels_of(shapes));
}

}  // namespace opsmith
