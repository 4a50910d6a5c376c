// Quantized tables that are tensors.

#include "opsmith/serving.h"

#include "lookup_arguments.h"
#include "ops/common/contiguous.h"
#include "opsmith/store.h"
#include "placement.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

constexpr int64_t record_length = std::tuple_size_v<FormatRecord>;

ConstView checked_format(const Check& check, const Tensor& format) {
  const ConstView view = view_of(format);
  check.index_vector("a format", view);
  check.shape("a format", view, {record_length});
  return view;
}

FormatRecord record_in(const Check& check, const Tensor& format) {
  FormatRecord record;
  const Contiguous values(torch_context(), checked_format(check, format));
  for (int64_t i = 0; i < record_length; ++i) record[i] = values.indices()[i];
  return record;
}

// An automatic range is in a tensor, and not in the type's name, so that it goes with the rows
// wherever PyTorch copies a module's buffers.
void set_automatic_range(const Check& check, QuantizedTable& table, const Tensor& format) {
  const FormatRecord record = record_in(check, format);
  table.type.fp8_exponent_bias = record.back();
  table.automatic_range = true;
  if (record == format_record(table.type, table.width)) return;
  check.fail("{} is not the format of {} fp8 values a row", Dims(record), table.width);
}

// The host must not wait for a GPU, and a graph would keep what it had read. So the kernels read
// the bias, which is the record's last number.
void leave_range_on_device(const Check& check, QuantizedTable& table, const Tensor& format) {
  const ConstView record = checked_format(check, format);
  table.device_fp8_bias = {
      record.as<std::byte>() + (record_length - 1) * record.byte_stride(0), record.dtype(), {1}};
}

/// A module's tables. `jit.trace` takes no list with gaps, so `remappings` are those of the tables
/// that `pruned` lists, and `formats` those of the tables whose type is plain "fp8".
struct TableArguments {
  const Tensors& weights;
  const Tensors& remappings;
  const Tensors& formats;
  const Ints& widths;
  const Ints& pruned;
  std::string_view types;
  std::string_view names;
};

std::vector<QuantizedTable> tables_of(const Check& check, TableArguments given,
                                      bool on_gpu = false) {
  auto& [weights, remappings, formats, widths, pruned, types, names] = given;
  check.that(widths.size() == weights.size(), "there are {} weights and {} widths", weights.size(),
             widths.size());
  check.that(remappings.size() == pruned.size(), "there are {} remappings for {} pruned tables",
             remappings.size(), pruned.size());
  std::vector<QuantizedTable> tables;
  tables.reserve(weights.size());
  size_t formats_used = 0;
  for (size_t t = 0; t < weights.size(); ++t) {
    const std::string_view type = take_word(types);
    tables.push_back({.rows = borrowed_view_of(weights[t]),
                      .width = widths[t],
                      .type = parse_row_type(type),
                      .name = take_word(names)});
    if (type != "fp8") continue;
    check.that(formats_used < formats.size(), "there are {} formats, and more fp8 tables",
               formats.size());
    (on_gpu ? leave_range_on_device : set_automatic_range)(check, tables.back(),
                                                           formats[formats_used++]);
  }
  for (size_t i = 0; i < pruned.size(); ++i) {
    check.that(pruned[i] >= 0 && pruned[i] < std::ssize(tables),
               "pruned[{}] is {}, but there are {} tables", i, pruned[i], tables.size());
    tables[pruned[i]].remapping = view_of(remappings[i]);
  }
  return tables;
}

template <class On>
Tensor forward_quantized(const Tensors& weights, const Tensors& remappings, const Tensors& formats,
                         const Ints& widths, const Ints& pruned, const std::string& types,
                         const Tensor& indices, const Tensor& offsets,
                         const OptionalTensor& per_sample_weights, const Ints& batch_sizes,
                         const std::string& pooling, const Ints& feature_tables,
                         const std::string& bounds_check, const std::string& names,
                         std::optional<ScalarType> output_dtype) {
  const Check check("quantized_embedding_forward");
  const On on(check, weights, remappings, formats, indices, offsets, per_sample_weights);
  const auto tables = tables_of(check, {weights, remappings, formats, widths, pruned, types, names},
                                std::is_same_v<On, OnGpu>);
  const EmbeddingOptions options{parse_pooling(check, pooling), feature_tables,
                                 parse_bounds_check(check, bounds_check)};
  const EmbeddingBatch batch{view_of(indices), view_of(offsets), view_of(per_sample_weights),
                             batch_sizes};
  Tensor out = on.new_tensor(quantized_embedding_output_shape(tables, batch, options),
                             output_dtype.value_or(ScalarType::Float));
  warn_of(quantized_embedding_forward(on.executor(), tables, batch, mutable_view_of(out), options));
  return out;
}

int64_t update_quantized(const Tensor& weight, const OptionalTensor& remapping, int64_t width,
                         const std::string& type, const OptionalTensor& format, const Tensor& ids,
                         const Tensor& values) {
  QuantizedTable table{mutable_view_of(weight), width, parse_row_type(type), view_of(remapping)};
  if (format) set_automatic_range(Check("quantized_embedding_update"), table, *format);
  return quantized_embedding_update(torch_context(), table, view_of(ids), view_of(values));
}

void assign_quantized(const Tensor& weight, int64_t width, const std::string& type,
                      const Tensor& rows) {
  quantized_embedding_assign(torch_context(),
                             {mutable_view_of(weight), width, parse_row_type(type)}, view_of(rows));
}

// The path comes as numbers, since the kernels in Python that surround a write take only UTF-8.
void save_quantized(const Tensors& weights, const Tensors& remappings, const Tensors& formats,
                    const Ints& widths, const Ints& pruned, const std::string& types,
                    const std::string& pooling, const Ints& feature_tables,
                    const std::string& names, const Ints& path, const Tensors& origins) {
  const Check check("save_embeddings");
  std::vector<std::span<int64_t>> records;
  for (const Tensor& origin : origins) {
    const View record = mutable_view_of(origin);
    check.output("an origin", record, DType::int64, {record.elements()});
    records.emplace_back(record.as<int64_t>(), record.elements());
  }
  save_embeddings(std::string(path.begin(), path.end()),
                  tables_of(check, {weights, remappings, formats, widths, pruned, types, names}),
                  {parse_pooling(check, pooling), feature_tables}, records);
}

std::string choose_fp8(const Tensor& values, const OptionalTensor& remapping) {
  return name_of(choose_fp8_type(torch_context(), view_of(values), view_of(remapping)));
}

Tensor hashed_ids(const Tensor& ids) {
  Tensor out = new_tensor(hashed_ids_shape(ids.numel()), DType::int64);
  hash_ids(torch_context(), view_of(ids), mutable_view_of(out));
  return out;
}

Ints record_of_type(const std::string& type, int64_t width) {
  const FormatRecord record = format_record(parse_row_type(type), width);
  return {record.begin(), record.end()};
}

std::tuple<std::string, int64_t> read_format(const Tensor& format) {
  const FormatRecord record = record_in(Check("opsmith"), format);
  return {name_of(row_type_of(record)), record[1]};
}

const Family serving_family{
    bind<forward_quantized<OnCpu>, forward_quantized<OnGpu>>(
        "quantized_embedding_forward(Tensor[] weights, Tensor[] remappings, Tensor[] formats, "
        "int[] "
        "widths, int[] pruned, str types, Tensor indices, Tensor offsets, Tensor? "
        "per_sample_weights=None, SymInt[] batch_sizes=[], str pooling='sum', int[] "
        "feature_tables=[], str bounds_check='fatal', str names='', ScalarType? output_dtype=None) "
        "-> Tensor"),
    bind<update_quantized>(
        "_quantized_embedding_update(Tensor(a!) weight, Tensor? remapping, int width, str "
        "type, Tensor? format, Tensor ids, Tensor values) -> int"),
    bind<assign_quantized>(
        "_quantized_embedding_assign(Tensor(a!) weight, int width, str type, Tensor rows) -> ()",
        {"rows"}),
    bind<save_quantized>(
        "_save_embeddings(Tensor[] weights, Tensor[] remappings, Tensor[] formats, int[] widths, "
        "int[] pruned, str types, str pooling, int[] feature_tables, str names, int[] path, "
        "Tensor(a!)[] origins) -> ()"),
    bind<choose_fp8>("_choose_fp8_type(Tensor values, Tensor? remapping) -> str"),
    bind<hashed_ids>("_hash_ids(Tensor ids) -> Tensor"),
    bind<read_format>("_read_format(Tensor format) -> (str, int)"),
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) { m.def("_format_record(str type, int width) -> int[]"); }

STABLE_TORCH_LIBRARY_IMPL(opsmith, CompositeExplicitAutograd, m) {
  m.impl("_format_record", TORCH_BOX(&record_of_type));
}

}  // namespace opsmith::bindings
