#pragma once

// The files of programs and of deltas. Both are safetensors, with a graph in the metadata: see
// docs/programs.md and docs/recommenders.md.

#include <memory>
#include <string>
#include <vector>

#include "base/file.h"
#include "graph/compiled.h"
#include "ops/serving/live/live_tables.h"

namespace opsmith::graph {

inline constexpr const char* program_format = "opsmith.program";
inline constexpr const char* delta_format = "opsmith.delta";
inline constexpr const char* file_version = "1";
/// A revision in the metadata: the one that a delta follows, or that a program is.
inline constexpr const char* revision_key = "revision";
/// The two tensors that come last, so that a file can be written in one pass. The checksum covers
/// the digests of the tables' arrays, so it can be checked without reading those.
inline constexpr const char* digests_name = "digests";
inline constexpr const char* checksum_name = "checksum";

/// The arrays that a file may have for each table. `digests` has a row in this order for each.
enum TablePart : uint8_t { rows_part, ids_part, evicted_part, table_parts };
std::string part_name(int64_t table, TablePart part);

std::string text_of(const Revision& revision);
Revision parse_revision(const std::string& text);

struct SavedProgram {
  std::shared_ptr<const Compiled> compiled;
  Revision revision;
};
/// It sees the graph once the file has been checked, and before any weights are packed.
using GraphChange = std::function<Graph(Graph)>;
SavedProgram read_program(const Context& context, File file, const LoadOptions& options = {},
                          const GraphChange& change = {});

struct Delta {
  std::shared_ptr<Compiled> compiled;
  Revision follows, revision;
  std::vector<ops::serving::RowChanges> changes;  ///< For each table.
  std::vector<Constant> arrays;                   ///< The memory of those.
};
Delta read_delta(const Context& context, const File& file);

/// It notices accidents, such as a flipped bit or an edit by hand. It is no signature.
class Checksum {
 public:
  void add(const Context& context, const void* data, int64_t bytes);
  /// The array is contiguous.
  void add(const Context& context, const ConstView& array);
  uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 0;
};

/// For a reason that will be given the file's name.
void require(bool condition, std::string_view pattern, const auto&... values) {
  if (!condition) throw Error(format_text(pattern, values...));
}

}  // namespace opsmith::graph
