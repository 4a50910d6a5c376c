#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/arguments.h"

namespace opsmith::gpu {

/// Lines of up to this many bytes are transformed in shared memory, in one launch.
inline constexpr int fft_shared_bytes = 16 << 10;
inline constexpr int largest_gpu_radix = 13;

enum class Numbers : uint8_t {
  complex,
  real,
  bins,  ///< The first half of a real signal's spectrum.
};

/// One end of a transform. It holds the first `count` numbers of each line, and the others are
/// zero.
struct FftEnd {
  std::byte* data;
  StridedLayout lines;
  int64_t step;  ///< In bytes.
  int64_t count;
  Numbers numbers;
  bool conjugate;       ///< The numbers in memory are the conjugates of those in the transform.
  const void* factors;  ///< Each number of a line is multiplied by one. Or null.
};

/// Stockham's passes, which leave the frequencies in order.
struct FftPasses {
  FftEnd from;
  FftEnd to;
  double scale;
  int64_t length;
  const void* roots;  ///< `length` of them.
  int64_t done;       ///< The product of the earlier passes' radices.
  int count;
  int radices[15];
};

struct FftTables {
  void* roots;
  int64_t padded;
  /// For Bluestein's convolution, or null: `length` factors, and a filter of `padded` numbers.
  void* chirp;
  void* filter;
  int64_t length;
};

}  // namespace opsmith::gpu
