#pragma once

// The embedding tables of a program. Unlike its constants, they may stay in its file, and a delta
// changes only some of their rows. docs/recommenders.md is the guide.

#include <cstdint>
#include <optional>
#include <string>

#include "opsmith/quantize.h"

namespace opsmith {

/// All that stays the same about a table while its rows change.
struct Table {
  std::string name;
  int64_t width = 0;
  RowType type{};
  /// Ids run from 0 up to this. Without it any int64 is an id, and the table must be `keyed`.
  std::optional<int64_t> id_count{};
  /// Whether only some ids have rows, which deltas may add and evict. The others read as zeros,
  /// and count in the length of a mean.
  bool keyed = false;
  bool automatic_range = false;  ///< As in `QuantizedTable`.

  bool operator==(const Table&) const = default;
};

struct TableRows {
  /// Floats [n, width], or uint8 [n, bytes_per_row] in the table's type.
  ConstView values;
  /// int32 or int64 [n], distinct. All the rows of a table that is not keyed, in order, need none.
  ConstView ids{};
};

enum class TablePlace : uint8_t {
  memory,  ///< The rows are read and checked when the file is opened, and lie on huge pages.
  mapped,  ///< The system reads each page when it is first used, and processes share it.
  disk,    ///< The rows are read as in `DiskEmbeddings`, through a cache of those in most use.
};

}  // namespace opsmith
