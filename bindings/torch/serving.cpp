// Quantized tables that are tensors.

#include "opsmith/serving.h"

#include "lookup_arguments.h"
#include "opsmith/store.h"
#include "placement.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

using OptionalTensors = std::vector<OptionalTensor>;

// `remappings` has an entry per table, or none.
std::vector<QuantizedTable> tables_of(const Check& check, const Tensors& weights,
                                      const OptionalTensors& remappings, const Ints& widths,
                                      std::string_view types, std::string_view names) {
  check.that(widths.size() == weights.size() &&
                 (remappings.empty() || remappings.size() == weights.size()),
             "there are {} weights, {} widths and {} remappings", weights.size(), widths.size(),
             remappings.size());
  std::vector<QuantizedTable> tables;
  tables.reserve(weights.size());
  for (size_t t = 0; t < weights.size(); ++t) {
    tables.push_back({.rows = borrowed_view_of(weights[t]),
                      .width = widths[t],
                      .type = parse_row_type(take_word(types)),
                      .remapping = remappings.empty() ? ConstView() : view_of(remappings[t]),
                      .name = take_word(names)});
  }
  return tables;
}

template <class On>
Tensor forward_quantized(const Tensors& weights, const OptionalTensors& remappings,
                         const Ints& widths, const std::string& types, const Tensor& indices,
                         const Tensor& offsets, const OptionalTensor& per_sample_weights,
                         const Ints& batch_sizes, const std::string& pooling,
                         const Ints& feature_tables, const std::string& bounds_check,
                         const std::string& names, std::optional<ScalarType> output_dtype) {
  const Check check("quantized_embedding_forward");
  const On on(check, weights, remappings, indices, offsets, per_sample_weights);
  const auto tables = tables_of(check, weights, remappings, widths, types, names);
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
                         const std::string& type, const Tensor& ids, const Tensor& values) {
  return quantized_embedding_update(
      torch_context(), {mutable_view_of(weight), width, parse_row_type(type), view_of(remapping)},
      view_of(ids), view_of(values));
}

void save_quantized(const Tensors& weights, const OptionalTensors& remappings, const Ints& widths,
                    const std::string& types, const std::string& pooling,
                    const Ints& feature_tables, const std::string& names, const std::string& path) {
  const Check check("save_embeddings");
  save_embeddings(path, tables_of(check, weights, remappings, widths, types, names),
                  {parse_pooling(check, pooling), feature_tables});
}

const Family serving_family{
    bind<forward_quantized<OnCpu>, forward_quantized<OnGpu>>(
        "quantized_embedding_forward(Tensor[] weights, Tensor?[] remappings, int[] widths, str "
        "types, Tensor indices, Tensor offsets, Tensor? per_sample_weights=None, SymInt[] "
        "batch_sizes=[], str pooling='sum', int[] feature_tables=[], str bounds_check='fatal', str "
        "names='', ScalarType? output_dtype=None) -> Tensor"),
    bind<update_quantized>(
        "_quantized_embedding_update(Tensor(a!) weight, Tensor? remapping, int width, str "
        "type, Tensor ids, Tensor values) -> int"),
    bind<save_quantized>(
        "_save_embeddings(Tensor[] weights, Tensor?[] remappings, int[] widths, str types, "
        "str pooling, int[] feature_tables, str names, str path) -> ()"),
};

}  // namespace
}  // namespace opsmith::bindings
