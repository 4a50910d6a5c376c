#pragma once

// Which file lies behind an address. Mapped tables are plain views, which anybody may pass on, so
// this is the only way to know that a table came from a file.

#include <span>
#include <vector>

#include "ops/serving/store/save.h"

namespace opsmith::ops::serving {

/// Maps the whole file, and remembers it until it is unmapped.
Mapping map_file(const SharedFile& file);

/// Fails if a table maps a file that was written to or truncated. Reading it would give other rows,
/// or end the process with SIGBUS.
void check_mappings(std::span<const QuantizedTable> tables);

/// For each file that the tables map: itself, or the last file that they saved in its place.
std::vector<Origin> origins_of(std::span<const QuantizedTable> tables);
/// Makes `saved` the origin of those tables whose origin it has replaced.
void replace_origins(std::span<const QuantizedTable> tables, const SharedFile& saved);

}  // namespace opsmith::ops::serving
