#pragma once

// An origin as plain numbers, which go with a copy of the rows, even to another process.

#include <cstdint>
#include <span>
#include <vector>

#include "ops/serving/store/save.h"

namespace opsmith::ops::serving {

/// With `hashed` it reads the file, unless that has been hashed before.
std::vector<int64_t> record_of(const StoredFile& file, bool hashed);

/// Whether a save to `path` would replace the recorded file, or whatever has taken its place.
bool saves_over(const Path& path, std::span<const int64_t> record);
/// The origin in a record that `path` saves over.
Origin origin_in(std::span<const int64_t> record, const Path& path);
/// Makes the record describe the file that has just replaced its own.
void renew(std::span<int64_t> record, const StoredFile& saved);

}  // namespace opsmith::ops::serving
