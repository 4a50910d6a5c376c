#pragma once

#include "handles.h"
#include "opsmith/collective.h"

namespace opsmith::bindings {

inline Handles<Communicator> communicators("an open communicator");

}  // namespace opsmith::bindings
