#include "kernels/serving/row_format.h"
#include "ops/embedding/gpu_batch.h"
#include "ops/serving/tables.h"
#include "opsmith/gpu.h"

namespace opsmith {
namespace ops::serving {
namespace {

gpu::LookupTable lookup_table(const QuantizedTable& table) {
  using enum gpu::Encoding;
  constexpr gpu::Encoding by_format[] = {float32, float16, int8, int4, int2, fp8};
  Rows rows = rows_of(table.rows);
  rows.width = table.width;
  gpu::LookupTable described = embedding::lookup_table(
      rows, by_format[static_cast<int>(table.type.format)], bits_per_value(table.type.format));
  described.remapping = remapping_of(table);
  described.fp8 = fp8_format(table.type);
  return described;
}

}  // namespace
}  // namespace ops::serving

BoundsReport quantized_embedding_forward(const gpu::Stream& stream,
                                         std::span<const QuantizedTable> tables,
                                         const EmbeddingBatch& batch, View out,
                                         const EmbeddingOptions& options) {
  constexpr const char* name = "quantized_embedding_forward";
  const Check check(name);
  check.that(!options.global_decay, "quantized tables have no global decay");
  const ops::embedding::Shapes shapes = ops::serving::checked_shapes(check, tables);
  const ops::embedding::Layout layout(check, shapes, batch, options);
  layout.check_output(check, out);

  std::vector<gpu::LookupTable> described;
  bool can_fault = options.bounds_check != BoundsCheck::ignore;
  for (const QuantizedTable& table : tables) {
    described.push_back(ops::serving::lookup_table(table));
    can_fault |= table.remapping.present();
  }
  gpu::Call call(name, stream);
  const gpu::LookupTable* sent_tables = call.send(described);
  const gpu::Batch sent =
      send_batch(call, shapes, layout, batch, out, options, ops::embedding::Pruning::allowed);
  launch_lookup(call, sent, layout, described, sent_tables);
  return can_fault ? call.read_faults(ops::embedding::labels_of(shapes)) : BoundsReport();
}

}  // namespace opsmith
