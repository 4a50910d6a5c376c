#pragma once

#include "opsmith/isa.h"

namespace opsmith {

/// Whether the CPU has the level's instructions and the operating system saves its registers.
bool cpu_runs(Isa isa);

}  // namespace opsmith
