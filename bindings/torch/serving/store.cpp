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

/// Weights, remappings, whether each table's range is automatic, and then a description.
using MappedTables = std::tuple<Tensors, Tensors, Ints, Words, Words, Ints, Ints, std::string>;

// A table that is not pruned gets an empty uint8 tensor for its remapping.
MappedTables tensors_of(const MappedEmbeddings& mapped) {
  const auto file = std::make_shared<MappedEmbeddings>(mapped);
  Tensors weights, remappings;
  Ints automatic;
  for (const QuantizedTable& table : file->tables()) {
    weights.push_back(tensor_over(table.rows, ScalarType::Byte, file));
    const ScalarType index =
        table.remapping.dtype() == DType::int64 ? ScalarType::Long : ScalarType::Int;
    remappings.push_back(table.remapping.present() ? tensor_over(table.remapping, index, file)
                                                   : new_tensor({0}, ScalarType::Byte));
    automatic.push_back(table.automatic_range);
  }
  return std::tuple_cat(std::tuple(weights, remappings, automatic),
                        describe(file->tables(), file->options()));
}

MappedTables map_file(const std::string& path) { return tensors_of(MappedEmbeddings(path)); }

// It takes any tensor, since only its address matters.
void check_mapped(const Tensor& tensor) {
  const QuantizedTable table{borrowed_view_of(tensor)};
  check_mapped_files({&table, 1});
}

Ints origin_of_mapped(const Tensor& tensor, bool hashed) {
  return origin_record({borrowed_view_of(tensor)}, hashed);
}

Handles<DiskEmbeddings> open_files("an open file of embeddings");

std::tuple<Tensor, Words, Words, Ints, Ints, std::string> open_disk(const std::string& path,
                                                                    int64_t cache_bytes) {
  const Tensor handle = open_files.add({path, cache_bytes});
  const auto tables = open_files[handle];
  return std::tuple_cat(std::tuple(handle), describe(tables->tables(), tables->options()));
}

Tensor copy_disk(const Tensor& handle) { return open_files.add(open_files[handle]->copy()); }

MappedTables map_disk(const Tensor& handle) { return tensors_of(open_files[handle]->map()); }

// As numbers, since a string that reaches Python must be UTF-8.
Ints path_of_disk(const Tensor& handle) {
  Ints bytes;
  for (const char c : open_files[handle]->path()) bytes.push_back(static_cast<uint8_t>(c));
  return bytes;
}

Ints stamp_of_disk(const Tensor& handle) {
  const auto stamp = open_files[handle]->stamp();
  return {stamp.begin(), stamp.end()};
}

int64_t digest_of_disk(const Tensor& handle) {
  return static_cast<int64_t>(open_files[handle]->digest());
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

std::tuple<Tensors, Tensors> unsaved_updates(const Tensor& handle) {
  const auto tables = open_files[handle];
  const auto updates =
      std::make_shared<std::vector<DiskEmbeddings::Updates>>(tables->unsaved_updates());
  Tensors all_ids, all_rows;
  for (size_t t = 0; t < updates->size(); ++t) {
    const auto& [ids, rows] = (*updates)[t];
    const QuantizedTable& table = tables->tables()[t];
    const Dims shape{std::ssize(ids), bytes_per_row(table.type.format, table.width)};
    all_ids.push_back(tensor_over(ids, ScalarType::Long, updates));
    all_rows.push_back(tensor_over({rows.data(), shape}, ScalarType::Byte, updates));
  }
  return {all_ids, all_rows};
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
    bind<unsaved_updates>("_disk_unsaved_updates(Tensor handle) -> (Tensor[], Tensor[])"),
    bind<copy_disk>("_disk_copy(Tensor handle) -> Tensor"),
    bind<map_disk>(
        "_disk_map(Tensor handle) -> (Tensor[], Tensor[], int[], str[], str[], int[], int[], str)"),
    bind<path_of_disk>("_disk_path(Tensor handle) -> int[]"),
    bind<stamp_of_disk>("_disk_stamp(Tensor handle) -> int[]"),
    bind<digest_of_disk>("_disk_digest(Tensor handle) -> int"),
    bind<check_mapped>("_check_mapped_file(Tensor tensor) -> ()"),
    bind<origin_of_mapped>("_origin_record(Tensor tensor, bool hashed) -> int[]"),
    bind<save_from_disk>("_disk_save(Tensor handle, str path) -> ()"),
    bind<statistics>("_disk_statistics(Tensor handle) -> int[]"),
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) {
  m.def(
      "_map_embeddings(str path) -> (Tensor[], Tensor[], int[], str[], str[], int[], int[], str)");
  m.def("_disk_open(str path, int cache_bytes) -> (Tensor, str[], str[], int[], int[], str)");
}

STABLE_TORCH_LIBRARY_IMPL(opsmith, CompositeExplicitAutograd, m) {
  m.impl("_map_embeddings", TORCH_BOX(&map_file));
  m.impl("_disk_open", TORCH_BOX(&open_disk));
}

}  // namespace opsmith::bindings
