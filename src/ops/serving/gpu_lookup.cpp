#include "kernels/serving/row_format.h"
#include "ops/embedding/gpu_batch.h"
#include "ops/serving/tables.h"
#include "opsmith/gpu.h"

namespace opsmith {
namespace ops::serving {
namespace {

embedding::EncodedTable encoded_table(const Check& check, const QuantizedTable& table) {
  using enum gpu::Encoding;
  constexpr gpu::Encoding by_format[] = {float32, float16, int8, int4, int2, fp8};
  Rows rows = rows_of(table.rows);
  rows.width = table.width;
  if (table.device_fp8_bias.present()) {
    check.index_vector("device_fp8_bias", table.device_fp8_bias);
    check.shape("device_fp8_bias", table.device_fp8_bias, {1});
  }
  const Minifloat range = fp8_format(table.type);
  // GPUs are little-endian, so a small int64 starts with the same int32.
  const auto* stored_bias = static_cast<const int32_t*>(table.device_fp8_bias.data());
  return {{rows, remapping_of(table), {stored_bias, range.bias, range.mantissa_bits}},
          by_format[static_cast<int>(table.type.format)],
          bits_per_value(table.type.format)};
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

  std::vector<ops::embedding::EncodedTable> described;
  bool can_fault = options.bounds_check != BoundsCheck::ignore;
  for (const QuantizedTable& table : tables) {
    check.that(!ops::serving::has_raw_ids(table),
               "a table of raw ids can be looked up only on a CPU");
    described.push_back(ops::serving::encoded_table(check, table));
    can_fault |= table.remapping.present();
  }
  gpu::Call call(name, stream, can_fault ? gpu::FaultReaders::host : gpu::FaultReaders::nobody);
  ops::embedding::SentBatch sent(call, shapes, layout, batch, out, options,
                                 ops::embedding::Pruning::allowed);
  launch_lookup(call, sent, described);
  return call.read_faults(ops::embedding::labels_of(shapes));
}

}  // namespace opsmith
