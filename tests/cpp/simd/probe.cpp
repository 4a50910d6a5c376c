#include "simd/target.h"

#include "probe.h"

namespace opsmith::OPSMITH_TARGET {

constinit const VectorProbe vector_probe_table = ProbeOf<Vector>::table;

}  // namespace opsmith::OPSMITH_TARGET
