#pragma once

#include <cstdint>

#include "opsmith/context.h"

namespace opsmith {

/// A hash of the whole 8-byte words among these bytes. Programs' files hold it, so it never
/// changes.
uint64_t digest_of(const Context& context, const void* data, int64_t bytes);

}  // namespace opsmith
