// Opening files of quantized tables.
//
// Tables on disk own a file, locks and a growing set of updates, so they are handles.

#include "opsmith/store.h"

#include <tuple>

#include "handles.h"
#include "lookup_arguments.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

using Words = std::vector<std::string>;
/// Names, types, widths, each feature's table, and the pooling.
using Description = std::tuple<Words, Words, Ints, Ints, std::string>;

Description describe(std::span<const QuantizedTable> tables, const EmbeddingOptions& options) {
  Words names, types;
  Ints widths;
  for (const QuantizedTable& table : tables) {
    names.emplace_back(table.name);
    types.push_back(name_of(table.type));
    widths.push_back(table.width);
  }
  return {names, types, widths, Ints(options.feature_tables.begin(), options.feature_tables.end()),
          std::string(name_of(options.pooling))};
}

// A table that is not pruned gets an empty uint8 tensor for its remapping.
std::tuple<Tensors, Tensors, Words, Words, Ints, Ints, std::string> map_file(
    const std::string& path) {
  const auto file = std::make_shared<MappedEmbeddings>(path);
  Tensors weights, remappings;
  for (const QuantizedTable& table : file->tables()) {
    weights.push_back(tensor_over(table.rows, ScalarType::Byte, file));
    const ScalarType index =
        table.remapping.dtype() == DType::int64 ? ScalarType::Long : ScalarType::Int;
    remappings.push_back(table.remapping.present() ? tensor_over(table.remapping, index, file)
                                                   : new_tensor({0}, ScalarType::Byte));
  }
  return std::tuple_cat(std::tuple(weights, remappings), describe(file->tables(), file->options()));
}

Handles<DiskEmbeddings> open_files("an open file of embeddings");

std::tuple<Tensor, Words, Words, Ints, Ints, std::string> open_disk(const std::string& path,
                                                                    int64_t cache_bytes) {
  const Tensor handle = open_files.add({path, cache_bytes});
  const auto tables = open_files[handle];
  return std::tuple_cat(std::tuple(handle), describe(tables->tables(), tables->options()));
}

// The last two arguments repeat what the file says, for the fake kernel.
Tensor forward_on_disk(const Tensor& handle, const Tensor& indices, const Tensor& offsets,
                       const OptionalTensor& per_sample_weights, const Ints& batch_sizes,
                       const std::string& bounds_check, ScalarType output_dtype,
                       const std::string& /*pooling*/, const Ints& /*feature_widths*/) {
  const auto tables = open_files[handle];
  const EmbeddingBatch batch{view_of(indices), view_of(offsets), view_of(per_sample_weights),
                             batch_sizes};
  Tensor out = new_tensor(
      quantized_embedding_output_shape(tables->tables(), batch, tables->options()), output_dtype);
  warn_of(tables->forward(torch_context(), batch, mutable_view_of(out),
                          parse_bounds_check(Check("disk_embedding_forward"), bounds_check)));
  return out;
}

int64_t update_on_disk(const Tensor& handle, int64_t table, const Tensor& ids,
                       const Tensor& values) {
  return open_files[handle]->update(torch_context(), table, view_of(ids), view_of(values));
}

std::tuple<Tensor, Tensor> unsaved_updates(const Tensor& handle, int64_t table) {
  const auto tables = open_files[handle];
  const auto updates = std::make_shared<DiskEmbeddings::Updates>(tables->unsaved_updates(table));
  const QuantizedTable& model = tables->tables()[table];
  const Dims shape{std::ssize(updates->ids), bytes_per_row(model.type.format, model.width)};
  return {tensor_over(updates->ids, ScalarType::Long, updates),
          tensor_over({updates->rows.data(), shape}, ScalarType::Byte, updates)};
}

void save_from_disk(const Tensor& handle, const std::string& path) {
  open_files[handle]->save(path);
}

Ints statistics(const Tensor& handle) {
  const auto [hits, misses, reads, cache_bytes, updated_rows] = open_files[handle]->statistics();
  return {hits, misses, reads, cache_bytes, updated_rows};
}

const Family store_family{
    bind<forward_on_disk>(
        "disk_embedding_forward(Tensor handle, Tensor indices, Tensor offsets, Tensor? "
        "per_sample_weights, SymInt[] batch_sizes, str bounds_check, ScalarType "
        "output_dtype, str pooling, int[] feature_widths) -> Tensor"),
    bind<update_on_disk>(
        "_disk_update(Tensor(a!) handle, int table, Tensor ids, Tensor values) -> int"),
    bind<unsaved_updates>("_disk_unsaved_updates(Tensor handle, int table) -> (Tensor, Tensor)"),
    bind<save_from_disk>("_disk_save(Tensor handle, str path) -> ()"),
    bind<statistics>("_disk_statistics(Tensor handle) -> int[]"),
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) {
  m.def("_map_embeddings(str path) -> (Tensor[], Tensor[], str[], str[], int[], int[], str)");
  m.def("_disk_open(str path, int cache_bytes) -> (Tensor, str[], str[], int[], int[], str)");
}

STABLE_TORCH_LIBRARY_IMPL(opsmith, CompositeExplicitAutograd, m) {
  m.impl("_map_embeddings", TORCH_BOX(&map_file));
  m.impl("_disk_open", TORCH_BOX(&open_disk));
}

}  // namespace opsmith::bindings
