#pragma once

#include <cstdint>

namespace opsmith {

/// The size of a transparent huge page, in bytes.
inline constexpr int64_t huge_page = int64_t{2} << 20;

}  // namespace opsmith
