#pragma once

// What the host and every kernel agree on. Each family's arguments.h adds its kernels' arguments:
// one plain struct each, passed by value.

#include <cstddef>
#include <cstdint>

#include "base/index_fault.h"
#include "base/inline.h"
#include "opsmith/view.h"

namespace opsmith::gpu {

inline constexpr int warp_lanes = 32;
/// Of every block. Kernels step through their work by the size of the grid, so any grid will do.
inline constexpr int block_shift = 8;
inline constexpr int block_threads = 1 << block_shift;
inline constexpr int block_warps = block_threads / warp_lanes;

/// For the arrays in a launch's arguments. The limit is 4096 bytes for all of them, and HIP keeps
/// some of those for itself.
inline constexpr size_t most_argument_bytes = 3840;

/// How many faults there were, and what one of them was.
struct FaultRecord {
  unsigned long long count;
  const char* operator_name;  ///< A literal of the host's.
  IndexFault fault;
  int64_t values[6];
};

struct FaultRecords {
  FaultRecord fatal;
  FaultRecord repaired;

  bool any() const { return fatal.count + repaired.count > 0; }
};

/// Where kernels record faults. Either place may be null.
struct FaultSink {
  FaultRecords* of_call;
  FaultRecords* deferred;
  const char* operator_name;
};

/// Where the elements of an array lie, in row-major order.
struct StridedLayout {
  int64_t sizes[max_rank];
  int64_t byte_strides[max_rank];
  int64_t elements;
  int rank;
  int element_bytes;

  OPSMITH_INLINE int64_t offset(int64_t element) const {
    int64_t bytes = 0;
    for (int axis = rank - 1; axis >= 0; --axis) {
      bytes += element % sizes[axis] * byte_strides[axis];
      element /= sizes[axis];
    }
    return bytes;
  }
};

}  // namespace opsmith::gpu
