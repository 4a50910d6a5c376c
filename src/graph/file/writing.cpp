#include "graph/file/writing.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "graph/constants.h"
#include "graph/file/graph_text.h"
#include "graph/live_program.h"
#include "ops/common/digest.h"

namespace opsmith {
namespace graph {
namespace {

const Check saving("save");

}  // namespace

std::vector<StoredArray> FileWriter::table_arrays(std::span<const TableContents> contents) const {
  saving.that(contents.size() == tables_.size(), "the program has {} tables, got contents for {}",
              tables_.size(), contents.size());
  std::vector<StoredArray> arrays;
  for (int64_t t = 0; t < std::ssize(tables_); ++t) {
    const Table& table = tables_[t];
    const auto& [rows, evicted] = contents[t];
    const int64_t bytes = bytes_per_row(table.type.format, table.width);
    saving.that(below(rows, INT64_MAX / 1024 / bytes) &&
                    (place_.follows || table.keyed || rows == table.id_count),
                "table '{}' cannot have {} rows in this file", table.name, rows);
    saving.that(evicted.empty() || (place_.follows && table.keyed),
                "only a delta can evict ids, and only from a keyed table; '{}' has some",
                table.name);
    const auto add = [&](TablePart part, DType dtype, const Dims& shape) {
      arrays.push_back({part_name(t, part), {nullptr, dtype, shape}});
    };
    add(rows_part, DType::uint8, {rows, bytes});
    if (place_.follows) {
      add(ids_part, DType::int64, {rows});
      add(evicted_part, DType::int64, {std::ssize(evicted)});
    } else if (table.keyed) {
      add(ids_part, DType::int64, hashed_ids_shape(rows));
    }
  }
  // The format allows no gaps, so arrays are aligned by their order: most divisible size first.
  std::ranges::sort(arrays, {}, [](const StoredArray& array) {
    return std::pair(-std::countr_zero(static_cast<uint64_t>(array.layout.bytes())),
                     std::string_view(array.name));
  });
  return arrays;
}

FileWriter::FileWriter(const Context& context, const Compiled& program, const Path& path,
                       std::span<const TableContents> contents, const PlaceInChain& place)
    : tables_(program.graph.tables().begin(), program.graph.tables().end()),
      place_(place),
      draft_(path) {
  const Graph& graph = program.graph;
  std::vector<StoredArray> arrays = table_arrays(contents);
  for (const TableContents& own : contents)
    progress_.emplace_back().evicted.assign(own.evicted.begin(), own.evicted.end());
  for (Value value = 0; value < std::ssize(graph.nodes()); ++value) {
    if (graph.node(value).op != Op::constant) continue;
    Constant constant = *graph.node(value).constant;
    size_t part = 0;
    for (const ConstView* array : arrays_of(constant))
      arrays.push_back(
          {array_name(value, constant, part++), {nullptr, array->dtype(), array->shape()}});
  }
  if (!tables_.empty())
    arrays.push_back({digests_name, {nullptr, DType::int64, {std::ssize(tables_), table_parts}}});
  arrays.push_back({checksum_name, {nullptr, DType::uint8, {8}}});

  Metadata metadata{{"format", place.follows ? delta_format : program_format},
                    {"version", file_version}};
  const auto note = [&](const char* key, const std::string& text) {
    checksum_.add(context, text.data(), std::ssize(text));
    metadata[key] = text;
  };
  note("graph", graph_to_text(graph));
  if (const auto& revision = place.follows ? place.follows : place.is)
    note(revision_key, text_of(*revision));
  const std::string header = lay_out(metadata, arrays);
  for (const StoredArray& array : arrays) arrays_[array.name] = array;
  draft_.file().write(0, header.data(), std::ssize(header));
  write_constants(context, program);
}

void FileWriter::write_constants(const Context& context, const Compiled& program) {
  const Graph& graph = program.graph;
  for (Value value = 0; value < std::ssize(graph.nodes()); ++value) {
    if (graph.node(value).op != Op::constant) continue;
    Constant constant = *graph.node(value).constant;
    if (!constant.owner) {
      constant = allocated_like(constant);
      unpack_weights(context, program.packed.at(value), writable(matrix_of(constant)));
    }
    size_t part = 0;
    for (const ConstView* array : arrays_of(constant)) {
      checksum_.add(context, *array);
      draft_.file().write(arrays_.at(array_name(value, constant, part++)).offset, array->data(),
                          array->bytes());
    }
  }
}

void FileWriter::write(const Context& context, int64_t table, TablePart part, const Rows& rows,
                       int64_t first) {
  const int64_t bytes = rows.width * size_of(rows.dtype);
  draft_.file().write(arrays_.at(part_name(table, part)).offset + first * bytes, rows.data,
                      rows.count * bytes);
  progress_[table].digests[part] += digest_of_rows(context, rows, first);
}

void FileWriter::add(const Context& context, int64_t table, const TableRows& rows) {
  saving.that(!finished_, "the file has been finished");
  saving.that(below(table, std::ssize(tables_)), "there is no table {} among {}", table,
              tables_.size());
  const Table& own = tables_[table];
  TableProgress& done = progress_[table];
  saving.that(done.rows >= 0, "the ids of table '{}' have been refused", own.name);
  saving.rank("values", rows.values, 2);
  saving.has_address("values", rows.values);
  const int64_t count = rows.values.size(0);
  const int64_t expected = arrays_.at(part_name(table, rows_part)).layout.size(0);
  saving.that(count <= expected - done.rows, "table '{}' was to have {} rows, and these make {}",
              own.name, expected, done.rows + count);
  saving.that(rows.ids.present() == (place_.follows || own.keyed),
              "the rows of table '{}' must come {} their ids", own.name,
              rows.ids.present() ? "in order, without" : "with");
  if (rows.ids.present()) {
    saving.index_vector("ids", rows.ids);
    saving.shape("ids", rows.ids, {count});
    saving.has_address("ids", rows.ids);
  }
  const std::string label = format_text("table '{}'", own.name);
  const ops::serving::EncodedRows encoded(Check(label), context, ops::serving::without_rows(own),
                                          count, rows.values);
  const Contiguous ids(context, rows.ids);
  write(context, table, rows_part, encoded.rows(), done.rows);
  for (int64_t i = 0; i < ids.elements(); ++i) done.ids.push_back(ids.indices()[i]);
  done.rows += count;
  // Each table's ids go as soon as it is whole, so that those of only one are held.
  if (count > 0 && done.rows == expected) write_ids(context, table);
}

void FileWriter::write_ids(const Context& context, int64_t table) {
  const std::vector<int64_t> ids = std::exchange(progress_[table].ids, {});
  // If the ids turn out to be wrong, `finish` must not take the table for whole.
  const int64_t rows = std::exchange(progress_[table].rows, -1);
  const std::vector<int64_t>& evicted = progress_[table].evicted;
  if (place_.follows || tables_[table].id_count)
    ops::serving::check_ids_of(saving, tables_[table], ids, evicted);
  if (place_.follows) {
    write(context, table, ids_part, rows_of(ConstView(ids)), 0);
    write(context, table, evicted_part, rows_of(ConstView(evicted)), 0);
  } else if (tables_[table].keyed) {
    const Dims shape = hashed_ids_shape(std::ssize(ids));
    const Constant hashed = new_array(DType::int64, shape);
    hash_ids(context, ids, writable(hashed.array));
    write(context, table, ids_part, rows_of(hashed.array), 0);
  }
  progress_[table].rows = rows;
}

Revision FileWriter::finish(const Context& context) {
  saving.that(!std::exchange(finished_, true), "the file has been finished");
  std::vector<uint64_t> digests;
  for (int64_t t = 0; t < std::ssize(tables_); ++t) {
    const int64_t expected = arrays_.at(part_name(t, rows_part)).layout.size(0);
    saving.that(progress_[t].rows == expected, "table '{}' was to have {} rows, and has {}",
                tables_[t].name, expected, std::max<int64_t>(progress_[t].rows, 0));
    if (expected == 0) write_ids(context, t);
    digests.insert(digests.end(), progress_[t].digests.begin(), progress_[t].digests.end());
  }
  if (!digests.empty()) {
    const auto& [name, layout, offset] = arrays_.at(digests_name);
    checksum_.add(context, {digests.data(), layout.dtype(), layout.shape()});
    draft_.file().write(offset, digests.data(), layout.bytes());
  }
  const uint64_t sum = checksum_.value();
  draft_.file().write(arrays_.at(checksum_name).offset, &sum, sizeof sum);
  draft_.publish();
  if (place_.follows) return {place_.follows->base, place_.follows->number + 1, sum};
  return place_.is.value_or(Revision{sum, 0, sum});
}

}  // namespace graph

struct ProgramWriter::State : graph::FileWriter {
  using FileWriter::FileWriter;
};

ProgramWriter::ProgramWriter(const Context& context, const Program& program,
                             const std::string& path, std::span<const TableContents> tables,
                             std::optional<Revision> follows)
    : state_(std::make_unique<State>(context, *program.live_->compiled(), Path(path), tables,
                                     graph::PlaceInChain{follows})) {}
ProgramWriter::ProgramWriter(ProgramWriter&&) noexcept = default;
ProgramWriter& ProgramWriter::operator=(ProgramWriter&&) noexcept = default;
ProgramWriter::~ProgramWriter() = default;

void ProgramWriter::add(const Context& context, int64_t table, const TableRows& rows) {
  state_->add(context, table, rows);
}

Revision ProgramWriter::finish(const Context& context) { return state_->finish(context); }

}  // namespace opsmith
