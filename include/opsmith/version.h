#pragma once

#include <string_view>

namespace opsmith {

// CMake and pyproject.toml read the version from this line.
inline constexpr std::string_view version = "0.1.0";

}  // namespace opsmith
