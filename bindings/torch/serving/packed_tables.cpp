// Lookups and updates on FBGEMM's flat buffers. Names and arguments are FBGEMM's.

#include <algorithm>
#include <array>
#include <mutex>
#include <set>

#include "bridge.h"
#include "fbgemm_types.h"
#include "flat.h"
#include "ops/common/bytes.h"
#include "opsmith/memory.h"
#include "opsmith/serving.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

// FBGEMM's module allocates its own buffers, so they move at their first lookup.
void move_to_huge_pages_once(const View& buffer) {
  constexpr int64_t least_bytes = 4 << 20;
  constexpr size_t most_remembered = 4096;
  if (buffer.bytes() < least_bytes) return;
  static std::mutex mutex;
  static std::set<std::pair<void*, int64_t>> moved;
  {
    const std::scoped_lock lock(mutex);
    if (moved.size() == most_remembered) moved.clear();
    if (!moved.emplace(buffer.data(), buffer.bytes()).second) return;
  }
  move_to_huge_pages(buffer.data(), buffer.bytes());
}

// The stable ABI has no quint4x2, so an operator of the plug-in's host makes the tensor.
Tensor new_int4_tensor(int64_t rows, int64_t bytes) {
  std::array stack{box(rows), box(2 * bytes)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("opsmith::_empty_int4", "", stack.data(), TORCH_ABI_VERSION));
  return unbox<Tensor>(stack[0]);
}

// How many ids the bags hold. Any after the last offset are padding.
int64_t ids_in_bags(const ConstView& offsets, int64_t ids) {
  if (offsets.size(0) == 0) return ids;
  const int64_t last = IndexArray{
      offsets.data(), offsets.dtype() == DType::int64}[(offsets.size(0) - 1) * offsets.stride(0)];
  return last < 0 ? ids : std::min(last, ids);
}

// The first `rows` rows of a new output, whose others become zero.
View leading_rows(const View& out, int64_t rows) {
  zero_bytes(torch_context(), out, rows * row_bytes(out), out.bytes());
  return {out.data(), out.dtype(), with_trailing({rows}, out)};
}

void check_fp8_format(const Check& check, const RowType& type) {
  check.that(
      type.format != RowFormat::fp8 || (type.fp8_exponent_bits > 0 && type.fp8_exponent_bias > 0),
      "FP8 requires fp8_exponent_bits > 0 (got {}) and fp8_exponent_bias > 0 (got {})",
      type.fp8_exponent_bits, type.fp8_exponent_bias);
}

struct Lookup {
  std::vector<QuantizedTable> tables;
  EmbeddingBatch batch;
  EmbeddingOptions options;
  CachedRows cache;
  int64_t padding_rows;  ///< Without pooling, ids outside the bags still have rows in the output.

  // The lookup checks the shape again, so the usual one is worked out without checks of its own.
  Dims output_shape() const {
    if (options.pooling == Pooling::none || tables.empty() || batch.offsets.size(0) == 0)
      return quantized_embedding_output_shape(tables, batch, options);
    Dims shape{(batch.offsets.size(0) - 1) / std::ssize(tables), 0};
    for (const QuantizedTable& table : tables) shape[1] += table.width;
    return shape;
  }

  Tensor floats(ScalarType dtype) const {
    const Dims shape = output_shape();
    Tensor out = new_tensor({shape[0] + padding_rows, shape[1]}, dtype);
    quantized_embedding_forward(torch_context(), tables, batch,
                                leading_rows(mutable_view_of(out), shape[0]), options, cache);
    return out;
  }

  Tensor pooled_bytes() const {
    const Tensor sums = floats(ScalarType::Float);
    Ints widths;
    for (const QuantizedTable& table : tables) widths.push_back(table.width);
    Tensor out =
        new_tensor({sums.size(0), sums.size(1) + 8 * std::ssize(tables)}, ScalarType::Byte);
    quantize_pooled(torch_context(), view_of(sums), widths, mutable_view_of(out));
    return out;
  }

  Tensor raw_rows(const Check& check, RowFormat format) const {
    const Dims shape = quantized_embedding_output_shape(tables, batch, options);
    check.that(tables[0].type.format == format,
               "{} output are only supported for {} weights, whose rows it copies; got {}",
               name_of(format), name_of(format), name_of(tables[0].type.format));
    const Dims bytes{shape[0] + padding_rows, bytes_per_row(format, shape[1])};
    Tensor out = format == RowFormat::int8 ? new_tensor(bytes, ScalarType::Byte)
                                           : new_int4_tensor(bytes[0], bytes[1]);
    quantized_embedding_gather(
        torch_context(), tables, batch,
        leading_rows({out.mutable_data_ptr(), DType::uint8, bytes}, shape[0]), options, cache);
    return out;
  }
};

Tensor lookup(const Tensor& dev_weights, const Tensor& uvm_weights, const Tensor& placements,
              const Tensor& starts, const Tensor& types, const Tensor& width_sums,
              int64_t total_width, int64_t /*max_int2_D*/, int64_t /*max_int4_D*/,
              int64_t /*max_int8_D*/, int64_t /*max_float16_D*/, int64_t /*max_float32_D*/,
              const Tensor& indices, const Tensor& offsets, int64_t pooling_mode,
              const OptionalTensor& weights, int64_t output_dtype, const OptionalTensor& cache_rows,
              const OptionalTensor& cache_locations, std::optional<int64_t> row_alignment,
              std::optional<int64_t> /*max_float8_D*/, std::optional<int64_t> fp8_exponent_bits,
              std::optional<int64_t> fp8_exponent_bias) {
  const Check check("int_nbit_split_embedding_codegen_lookup_function");
  check.that(pooling_mode >= 0 && pooling_mode <= 2,
             "pooling_mode must be SUM (0), MEAN (1) or NONE (2), got {}", pooling_mode);
  const Flat table_starts(starts), table_types(types), columns(width_sums);
  const auto pooling = static_cast<Pooling>(pooling_mode);
  const int64_t features =
      pooling == Pooling::none ? table_starts.size(0) : std::max<int64_t>(columns.size(0) - 1, 0);
  const PackedTables packed{borrowed_view_of(dev_weights),
                            borrowed_view_of(uvm_weights),
                            table_starts.first(features),
                            table_types.first(features),
                            columns,
                            row_alignment.value_or(1),
                            fp8_exponent_bits.value_or(-1),
                            fp8_exponent_bias.value_or(-1)};
  const Tensor cast_offsets = as_offsets(offsets);
  const Flat ids(indices), bag_starts(cast_offsets), scales(weights), locations(cache_locations);
  const int64_t count = ids_in_bags(bag_starts, ids.size(0));
  const Lookup call{
      unpack_tables(packed, Flat(placements).first(features)),
      {ids.first(count), bag_starts, scales.elements() > 0 ? scales.first(count) : ConstView()},
      {pooling},
      {cache_rows && cache_rows->defined() ? borrowed_view_of(*cache_rows) : View(),
       locations.first(count)},
      pooling == Pooling::none ? ids.size(0) - count : 0};
  for (const QuantizedTable& table : call.tables) check_fp8_format(check, table.type);
  move_to_huge_pages_once(packed.host_weights);

  if (pooling == Pooling::none) {
    if (output_dtype == int8) return call.raw_rows(check, RowFormat::int8);
    if (output_dtype == int4) return call.raw_rows(check, RowFormat::int4);
  } else {
    int64_t width = 0;
    for (const QuantizedTable& table : call.tables) width += table.width;
    check.that(width == total_width, "total_D is {}, but D_offsets gives {}", total_width, width);
    if (output_dtype == int8) return call.pooled_bytes();
  }
  return call.floats(float_type_of(check, output_dtype));
}

void update_packed(const Tensor& dev_weights, const Tensor& uvm_weights, const Tensor& placements,
                   const Tensor& starts, const Tensor& types, const Tensor& width_sums,
                   const Tensor& bytes, const Tensor& tables, const Tensor& rows,
                   const Tensor& offsets, int64_t row_alignment, const OptionalTensor& cache_rows,
                   const OptionalTensor& cache_locations) {
  emb_inplace_update(
      torch_context(), {Flat(bytes), Flat(tables).first(rows.numel()), Flat(rows), Flat(offsets)},
      unpack_tables({mutable_view_of(dev_weights), mutable_view_of(uvm_weights), view_of(starts),
                     view_of(types), view_of(width_sums), row_alignment},
                    view_of(placements)),
      {mutable_view_of(cache_rows), view_of(cache_locations)});
}

const Family packed_tables_family{
    bind<lookup>(
        "int_nbit_split_embedding_codegen_lookup_function(Tensor dev_weights, Tensor uvm_weights, "
        "Tensor weights_placements, Tensor weights_offsets, Tensor weights_tys, Tensor D_offsets, "
        "SymInt total_D, int max_int2_D, int max_int4_D, int max_int8_D, int max_float16_D, int "
        "max_float32_D, Tensor indices, Tensor offsets, int pooling_mode, Tensor? indice_weights, "
        "int output_dtype=1, Tensor? lxu_cache_weights=None, Tensor? lxu_cache_locations=None, "
        "int? row_alignment=None, int? max_float8_D=0, int? fp8_exponent_bits=-1, int? "
        "fp8_exponent_bias=-1) -> Tensor"),
    bind<update_packed>(
        "emb_inplace_update(Tensor(a!) dev_weights, Tensor(b!) uvm_weights, Tensor "
        "weights_placements, Tensor weights_offsets, Tensor weights_tys, Tensor "
        "D_offsets, Tensor update_weights, Tensor update_table_indices, Tensor "
        "update_row_indices, Tensor update_offsets, int row_alignment=1, Tensor(c!)? "
        "lxu_cache_weights=None, Tensor? lxu_cache_locations=None) -> ()"),
};

}  // namespace
}  // namespace opsmith::bindings
