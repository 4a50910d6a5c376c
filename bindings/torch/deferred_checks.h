#pragma once

#include <cstdint>
#include <map>

#include "bridge.h"
#include "opsmith/gpu.h"

namespace opsmith::bindings {

/// What a thread keeps while it is within `opsmith.gpu.deferred_checks()`.
class DeferredChecks {
 public:
  /// Null outside such a block.
  static DeferredChecks* of_this_thread();

  gpu::FaultLog& log() { return log_; }

  /// Where the kernels on `device` count the refused steps among those that `step` has counted.
  View refused_among(const Tensor& step, TensorDevice device);
  /// Waits for those counts, and subtracts each from its `step`.
  void uncount_refused_steps();

 private:
  struct Counts {
    Tensor step;
    Tensor refused;
  };

  gpu::FaultLog log_;
  std::map<const void*, Counts> counts_;  ///< By the address of the step's value.
};

}  // namespace opsmith::bindings
