#pragma once

#include "base/file.h"

namespace opsmith {

/// Gives `to` the owner, group, mode, access control list and extended attributes of `from`, as
/// far as this process may. It fails if what it may not give decides who can read the file.
void copy_access(const File& from, const File& to);

}  // namespace opsmith
