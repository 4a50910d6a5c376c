#pragma once

#include <cstdint>

#include "opsmith/function_ref.h"

namespace opsmith::test {

/// How many times `work` asks for memory. It runs on a new thread, which has none kept from before.
int64_t allocations_of(FunctionRef<void()> work);

}  // namespace opsmith::test
