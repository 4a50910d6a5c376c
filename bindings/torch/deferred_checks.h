#pragma once

// What `opsmith.gpu.deferred_checks()` keeps in C++.

#include <memory>

#include "opsmith/gpu.h"

namespace opsmith::bindings {

/// Null unless this thread is within such a block.
std::shared_ptr<gpu::FaultLog> fault_log_of_this_thread();

}  // namespace opsmith::bindings
