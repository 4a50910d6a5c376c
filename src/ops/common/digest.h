#pragma once

#include <cstdint>

#include "base/rows.h"
#include "opsmith/context.h"

namespace opsmith {

/// A hash of the whole 8-byte words among these bytes. Programs' files hold it, so it never
/// changes.
uint64_t digest_of(const Context& context, const void* data, int64_t bytes);

/// A hash of each row's bytes, which is the same on every machine. A change within any eight
/// aligned bytes always changes it.
void hash_rows(const Context& context, const Rows& rows, uint64_t* hashes);

/// The digest of an array is the sum of this over its runs of rows, however it is cut into them.
/// `first` is the number of the run's first row.
uint64_t digest_of_rows(const Context& context, const Rows& rows, int64_t first);

}  // namespace opsmith
