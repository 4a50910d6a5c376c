// A program's tables: writing them as they stream by, reading them back, and applying deltas.

#include <tuple>

#include "graph/file/graph_text.h"
#include "graph/shared_program.h"
#include "ops/common/contiguous.h"
#include "ops/common/digest.h"
#include "opsmith/program_writer.h"

namespace opsmith::bindings {
namespace {

Handles<ProgramWriter> writers("a file that is being written");

Program program_of(const Tensor& handle) { return (*programs[handle])->program; }

void apply_delta(const Tensor& handle, const std::string& path) {
  program_of(handle).apply_delta(torch_context(), path);
}

Ints revision_of(const Tensor& handle) { return numbers_of(program_of(handle).revision()); }

/// As the JSON of a graph that has nothing else.
std::string tables_of_program(const Tensor& handle) {
  const Program program = program_of(handle);
  Graph only_tables;
  for (const Table& table : program.graph().tables()) only_tables.table(table);
  return graph::graph_to_text(only_tables);
}

Tensor served_ids(const Tensor& handle, int64_t table) {
  return tensor_of_ids(program_of(handle).ids_of(table));
}

Tensor served_rows(const Tensor& handle, int64_t table, const Tensor& ids, int64_t row_bytes) {
  Tensor out = new_tensor({ids.numel(), row_bytes}, DType::uint8);
  program_of(handle).copy_rows(torch_context(), table, view_of(ids), mutable_view_of(out));
  return out;
}

Tensor begin_file(const Tensor& handle, const std::string& path, const Ints& rows,
                  const Tensors& evicted, const Ints& follows) {
  std::vector<TableContents> contents;
  for (size_t t = 0; t < rows.size(); ++t) {
    const ConstView ids = view_of(evicted.at(t));
    Check("save").output("evicted", ids, DType::int64, {ids.elements()});
    contents.push_back({rows[t], {ids.as<int64_t>(), static_cast<size_t>(ids.elements())}});
  }
  std::optional<Revision> earlier;
  if (!follows.empty())
    earlier = {static_cast<uint64_t>(follows[0]), follows.at(1),
               static_cast<uint64_t>(follows.at(2))};
  return writers.add({torch_context(), program_of(handle), path, contents, earlier});
}

void add_to_file(const Tensor& writer, int64_t table, const Tensor& values,
                 const OptionalTensor& ids) {
  writers[writer]->add(torch_context(), table, {view_of(values), view_of(ids)});
}

Ints finish_file(const Tensor& writer) {
  return numbers_of(writers[writer]->finish(torch_context()));
}

Tensor row_hashes(const Tensor& rows) {
  Check("hash_rows").rank("rows", view_of(rows), 2);
  Tensor hashes = new_tensor({rows.size(0)}, DType::int64);
  hash_rows(torch_context(), rows_of(Contiguous(torch_context(), view_of(rows), 1)),
            mutable_view_of(hashes).as<uint64_t>());
  return hashes;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(opsmith, m) {
  m.def("_apply_delta(Tensor program, str path) -> ()");
  m.def("_program_revision(Tensor program) -> int[]");
  m.def("_program_tables(Tensor program) -> str");
  m.def("_served_ids(Tensor program, int table) -> Tensor");
  m.def("_served_rows(Tensor program, int table, Tensor ids, int row_bytes) -> Tensor");
  m.def(
      "_begin_file(Tensor program, str path, int[] rows, Tensor[] evicted, int[] follows) -> "
      "Tensor");
  m.def("_add_to_file(Tensor writer, int table, Tensor values, Tensor? ids) -> ()");
  m.def("_finish_file(Tensor writer) -> int[]");
  m.def("_hash_rows(Tensor rows) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(opsmith, CPU, m) {
  m.impl("_apply_delta", TORCH_BOX(&apply_delta));
  m.impl("_program_revision", TORCH_BOX(&revision_of));
  m.impl("_program_tables", TORCH_BOX(&tables_of_program));
  m.impl("_served_ids", TORCH_BOX(&served_ids));
  m.impl("_served_rows", TORCH_BOX(&served_rows));
  m.impl("_begin_file", TORCH_BOX(&begin_file));
  m.impl("_add_to_file", TORCH_BOX(&add_to_file));
  m.impl("_finish_file", TORCH_BOX(&finish_file));
  m.impl("_hash_rows", TORCH_BOX(&row_hashes));
}

}  // namespace opsmith::bindings
