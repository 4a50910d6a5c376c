#pragma once

#include <cstdint>

#include "kernels/dispatch.h"

namespace opsmith {

/// Two int16, the real part first, as a word.
using FixedComplex = uint32_t;

struct AudioKernels {
  /// `twiddles` is [3, quarter], for the last three quarters of each block.
  void (*bfly4)(FixedComplex* data, int64_t blocks, int64_t quarter, const FixedComplex* twiddles);
  /// `twiddles` has `count` / 2, from k = 1 on.
  void (*fftr)(FixedComplex* data, int64_t count, const FixedComplex* twiddles);
  void (*energies)(const FixedComplex* bins, int64_t count, uint32_t* out);
  /// `ends` has where each of `rows` + 1 bands ends.
  void (*accumulate)(const uint32_t* x, const uint16_t* weights, const int64_t* ends, int64_t rows,
                     uint64_t* out);
  /// Applies the window, and returns how far it then shifted the samples.
  int (*window)(const int16_t* samples, const int16_t* weights, int64_t count, int16_t* out);
};

OPSMITH_DISPATCH(AudioKernels, audio_kernels)

}  // namespace opsmith
