#pragma once

#include <cstddef>
#include <cstdint>

#include "base/loop_nest.h"
#include "opsmith/context.h"

namespace opsmith {

/// The views of a copy's loop nest.
enum CopySide : uint8_t { target, source };

/// Copies elements of `bytes` each, if one side has two or four rows that the other interleaves,
/// as shuffles of channels and pixels do.
bool copy_if_woven(const Context& context, const LoopNest& nest, int64_t bytes,
                   const std::byte* from, std::byte* to);

}  // namespace opsmith
