#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <utility>

#include "graph/constants.h"
#include "graph/file/graph_text.h"
#include "graph/file/program_file.h"
#include "graph/file/tensor_file.h"
#include "ops/common/digest.h"
#include "runtime/give_way.h"

namespace opsmith::graph {
namespace {

constexpr std::string_view changed_file =
    "it has been changed or damaged since it was saved: its checksum does not match";

void check_format(const Metadata& metadata, std::string_view wanted) {
  const auto entry = [&](const char* key) {
    return metadata.contains(key) ? metadata.at(key) : "";
  };
  require(entry("format") != delta_format || wanted == delta_format,
          "it is a delta. Load the program that it follows, and apply it to that");
  require(entry("format") != program_format || wanted == program_format,
          "it is a whole program, and not a delta");
  require(entry("format") == wanted && metadata.contains("graph"),
          "it is a safetensors file, but not a {} that opsmith saved",
          wanted == program_format ? "program" : "delta");
  require(entry("version") == file_version,
          "it has format version {}, and this release of opsmith reads version {}",
          entry("version").substr(0, 20), file_version);
}

/// Reads and checks all but the tables' arrays.
class FileReader {
 public:
  FileReader(const Context& context, const File& file, std::string_view format)
      : context_(context),
        file_(file),
        header_(read_header(file, [&](const Metadata& found) { check_format(found, format); })),
        unclaimed_bytes_(file.stamp().size - header_.data_start) {
    Checksum sum;
    const std::string& text = header_.metadata.at("graph");
    sum.add(context, text.data(), std::ssize(text));
    if (const auto found = header_.metadata.find(revision_key); found != header_.metadata.end()) {
      sum.add(context, found->second.data(), std::ssize(found->second));
      revision = parse_revision(found->second);
    }
    // A matrix is read again when it is packed, which keeps all but one of them out of memory.
    const auto summed = [&](const std::string& name, bool may_wait) {
      const StoredArray& array = claim(name);
      Constant constant = read(array);
      sum.add(context, constant.array);
      if (!may_wait) return constant;
      return deferred(constant, [this, &array](const Context&) { return read(array); });
    };
    graph = graph_from_text(text, summed);
    if (!graph.tables().empty()) {
      digests_ = summed(digests_name, false);
      expect(header_.arrays.at(digests_name), DType::int64,
             {std::ssize(graph.tables()), table_parts});
    }
    checksum = sum.value();
    const Constant stored = read(claim(checksum_name));
    require(stored.array.bytes() == sizeof checksum &&
                std::memcmp(stored.array.data(), &checksum, sizeof checksum) == 0,
            changed_file);
  }

  const StoredArray& claim(const std::string& name) {
    require(header_.arrays.contains(name), "it has no tensor '{}'", name);
    const StoredArray& array = header_.arrays.at(name);
    // This keeps the memory within the file's size, however often a graph names a tensor.
    unclaimed_bytes_ -= array.layout.bytes();
    require(unclaimed_bytes_ >= 0, "its tensors overlap");
    return array;
  }
  /// An array of any number of rows, or of `rows` if that is given.
  const StoredArray& claim(int64_t table, TablePart part, DType dtype, Dims shape,
                           std::optional<int64_t> rows) {
    const StoredArray& array = claim(part_name(table, part));
    shape[0] = rows.value_or(array.layout.size(0));
    expect(array, dtype, shape);
    return array;
  }
  void require_all_claimed() const {
    require(unclaimed_bytes_ == 0, "it has {} bytes that are no part of the program",
            unclaimed_bytes_);
  }

  Constant read(const StoredArray& array) const {
    Constant constant = new_array(array.layout.dtype(), array.layout.shape());
    file_.read(array.offset, writable(constant.array).data(), array.layout.bytes());
    return constant;
  }
  void check_digest(int64_t table, TablePart part, const ConstView& array) const {
    require(digest_of_rows(context_, rows_of(array), 0) ==
                digests_.array.as<uint64_t>()[table * table_parts + part],
            changed_file);
  }

  Graph graph;
  std::optional<Revision> revision;
  uint64_t checksum = 0;

 private:
  static void expect(const StoredArray& array, DType dtype, const Dims& shape) {
    require(array.layout.dtype() == dtype && array.layout.shape() == shape,
            "tensor '{}' must be {} {}, got {} {}", array.name, dtype, shape, array.layout.dtype(),
            array.layout.shape());
  }

  const Context& context_;
  const File& file_;
  FileHeader header_;
  int64_t unclaimed_bytes_;
  Constant digests_;
};

ops::serving::Contents contents_of(FileReader& reader) {
  ops::serving::Contents contents{};
  for (const Table& table : reader.graph.tables()) {
    const int64_t number = std::ssize(contents.tables);
    const int64_t bytes = bytes_per_row(table.type.format, table.width);
    const StoredArray& rows = reader.claim(number, rows_part, DType::uint8, {0, bytes},
                                           table.keyed ? std::nullopt : table.id_count);
    auto& stored = contents.tables.emplace_back(
        ops::serving::StoredTable{table.name,
                                  table.width,
                                  table.type,
                                  table.automatic_range,
                                  {rows.offset, rows.layout.size(0), bytes},
                                  {}});
    if (!table.keyed) continue;
    const Dims shape = hashed_ids_shape(rows.layout.size(0));
    stored.remapping = {reader.claim(number, ids_part, DType::int64, shape, shape[0]).offset,
                        shape[0], 8 * shape[1]};
  }
  return contents;
}

/// Puts the file's name before the reason of any error.
auto reading(const Path& path, const auto& read) {
  try {
    return read();
  } catch (const Error& error) {
    // A message can quote the file's bytes, which need not be text.
    std::string reason = error.what();
    std::erase_if(reason, [](char c) { return c < ' ' || c > '~'; });
    Check(path.name()).fail("{}", reason.substr(0, 1000));
  }
}

}  // namespace

std::string part_name(int64_t table, TablePart part) {
  constexpr std::string_view names[] = {"rows", "ids", "evicted"};
  return format_text("table.{}.{}", table, names[part]);
}

std::string text_of(const Revision& revision) {
  return format_text("{} {} {}", revision.base, revision.number, revision.latest);
}

Revision parse_revision(const std::string& text) {
  Revision revision;
  const int found = std::sscanf(text.c_str(), "%20" SCNu64 " %18" SCNd64 " %20" SCNu64,
                                &revision.base, &revision.number, &revision.latest);
  require(found == 3 && revision.number >= 0 && text_of(revision) == text,
          "its revision is not three numbers");
  return revision;
}

SavedProgram read_program(const Context& context, File file, const LoadOptions& options,
                          const GraphChange& change) {
  return reading(Path(file.path()), [&]() -> SavedProgram {
    FileReader reader(context, file, program_format);
    ops::serving::Contents contents = contents_of(reader);
    reader.require_all_claimed();
    if (change) reader.graph = change(std::move(reader.graph));
    const auto compiled = std::make_shared<Compiled>(context, std::move(reader.graph));
    if (!contents.tables.empty()) {
      ops::serving::BaseRows base(
          std::make_shared<ops::serving::StoredFile>(std::move(file), std::move(contents)),
          options.tables, options.cache_bytes);
      for (int64_t t = 0; base.writable() && t < std::ssize(base.views()); ++t) {
        reader.check_digest(t, rows_part, base.views()[t].rows);
        reader.check_digest(t, ids_part, base.views()[t].remapping);
      }
      compiled->tables = std::make_shared<ops::serving::LiveTables>(std::move(base));
    }
    return {compiled, reader.revision.value_or(Revision{reader.checksum, 0, reader.checksum})};
  });
}

Delta read_delta(const Context& context, const File& file) {
  return reading(file.path(), [&] {
    FileReader reader(context, file, delta_format);
    require(reader.revision.has_value(), "it does not say which revision it follows");
    Delta delta;
    delta.follows = reader.revision.value_or(Revision{});
    delta.revision = {delta.follows.base, delta.follows.number + 1, reader.checksum};
    for (const Table& table : reader.graph.tables()) {
      give_way();
      const int64_t number = std::ssize(delta.changes);
      const auto read = [&](TablePart part, DType dtype, const Dims& shape,
                            std::optional<int64_t> count) {
        const ConstView array =
            delta.arrays.emplace_back(reader.read(reader.claim(number, part, dtype, shape, count)))
                .array;
        reader.check_digest(number, part, array);
        return array;
      };
      const auto read_ids = [&](TablePart part, std::optional<int64_t> count) {
        const ConstView ids = read(part, DType::int64, {0}, count);
        return std::span(ids.as<int64_t>(), ids.size(0));
      };
      const ConstView rows =
          read(rows_part, DType::uint8, {0, bytes_per_row(table.type.format, table.width)}, {});
      const auto ids = read_ids(ids_part, rows.size(0));
      const auto evicted = read_ids(evicted_part, table.keyed ? std::nullopt : std::optional(0));
      ops::serving::check_ids_of(Check("its rows"), table, {ids.begin(), ids.end()}, evicted);
      delta.changes.push_back({ids, rows_of(rows), evicted});
    }
    reader.require_all_claimed();
    give_way();
    delta.compiled = std::make_shared<Compiled>(context, std::move(reader.graph));
    return delta;
  });
}

}  // namespace opsmith::graph
