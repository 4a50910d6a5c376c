#pragma once

// For files that are compiled once per level. The build sets OPSMITH_TARGET to the level's name,
// which is also its namespace, and OPSMITH_TARGET_HEADER and OPSMITH_TARGET_VECTOR to its vectors.

#include OPSMITH_TARGET_HEADER

namespace opsmith::OPSMITH_TARGET {

using Vector = simd::OPSMITH_TARGET_VECTOR;

}  // namespace opsmith::OPSMITH_TARGET
