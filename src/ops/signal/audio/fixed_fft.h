#pragma once

#include <vector>

#include "kernels/signal/audio/kernels.h"

namespace opsmith::ops::signal {

/// The real transform of 2 * `pairs` samples, where `pairs` is a power of 4.
class FixedFft {
 public:
  FixedFft(int64_t pairs, Isa isa);
  /// Writes `pairs` + 1 bins.
  void run(const int16_t* samples, FixedComplex* bins) const;

 private:
  const AudioKernels& kernels_;
  std::vector<int32_t> reversed_;
  std::vector<FixedComplex> pass_twiddles_, real_twiddles_;
};

}  // namespace opsmith::ops::signal
