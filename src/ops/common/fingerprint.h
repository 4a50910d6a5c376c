#pragma once

#include <cstdint>
#include <span>

#include "opsmith/context.h"
#include "opsmith/view.h"

namespace opsmith {

/// A hash of where the arrays lie and of all their bytes, made as fast as memory can be read. It
/// differs between instruction sets, so unlike `digest_of` it is never stored. Strides must not be
/// negative.
uint64_t fingerprint_of(const Context& context, std::span<const ConstView> arrays);

}  // namespace opsmith
