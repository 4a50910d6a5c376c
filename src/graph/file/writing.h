#pragma once

#include <array>
#include <optional>
#include <vector>

#include "base/replace_file.h"
#include "graph/file/program_file.h"
#include "graph/file/tensor_file.h"
#include "opsmith/program_writer.h"

namespace opsmith::graph {

/// With neither, a file is the base of a new chain.
struct PlaceInChain {
  std::optional<Revision> follows{};  ///< It is the delta after this.
  std::optional<Revision> is{};       ///< It is a whole program that includes some deltas.
};

/// What `ProgramWriter` describes.
class FileWriter {
 public:
  FileWriter(const Context& context, const Compiled& program, const Path& path,
             std::span<const TableContents> contents, const PlaceInChain& place);

  void add(const Context& context, int64_t table, const TableRows& rows);
  Revision finish(const Context& context);

 private:
  struct TableProgress {
    int64_t rows = 0;
    std::vector<int64_t> ids, evicted;
    std::array<uint64_t, table_parts> digests{};
  };

  std::vector<StoredArray> table_arrays(std::span<const TableContents> contents) const;
  void write_constants(const Context& context, const Compiled& program);
  /// Writes some rows of one of a table's arrays.
  void write(const Context& context, int64_t table, TablePart part, const Rows& rows,
             int64_t first);
  void write_ids(const Context& context, int64_t table);

  std::vector<Table> tables_;
  PlaceInChain place_;
  NewFile draft_;
  std::map<std::string, StoredArray> arrays_;
  std::vector<TableProgress> progress_;
  Checksum checksum_;
  bool finished_ = false;
};

}  // namespace opsmith::graph
