#pragma once

// Writing a program's file, or a delta for it, while the tables' rows pass through a piece at a
// time. docs/recommenders.md is the guide.

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "opsmith/program.h"

namespace opsmith {

/// What a file is to hold of one table.
struct TableContents {
  /// How many rows will be added. In a base, a table that is not keyed needs all of its own.
  int64_t rows = 0;
  /// In a delta, the ids of a keyed table that no longer have rows.
  std::span<const int64_t> evicted{};
};

/// It holds no rows, and eight bytes for each id that it is given. Nothing appears at the path
/// unless `finish` succeeds, and then the whole file does.
class ProgramWriter {
 public:
  /// The graph and the dense weights are those of `program`, and any rows that it has are not
  /// used. The file is the delta that comes after `follows` or, without that, a base.
  ProgramWriter(const Context& context, const Program& program, const std::string& path,
                std::span<const TableContents> tables, std::optional<Revision> follows = {});
  ProgramWriter(ProgramWriter&&) noexcept;
  ProgramWriter& operator=(ProgramWriter&&) noexcept;
  ~ProgramWriter();

  /// Adds a table's next rows. In a delta they always need their ids.
  void add(const Context& context, int64_t table, const TableRows& rows);
  /// Returns the revision that a program has once it is loaded from this file, or has applied it.
  Revision finish(const Context& context);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace opsmith
