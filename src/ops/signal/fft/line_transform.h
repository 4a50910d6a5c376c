#pragma once

// The ways to transform lines of one length. Some are built on others.

#include <complex>
#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/signal/fft/kernels.h"
#include "opsmith/context.h"

namespace opsmith::ops::signal {

template <class T>
struct LineJob {
  /// Both have contiguous lines, except for a `direct` transform. They may be the same.
  Lines<const T> in;
  Lines<T> out;
  int64_t lines;
  bool inverse;
  T scale;
  T* work;
  const T* upcoming = nullptr;  ///< The next job's lines, if they lie together.
  int64_t upcoming_size = 0;
};

template <class T>
class LineTransform {
 public:
  virtual ~LineTransform() = default;
  /// Takes up to `group` lines. The context is for the threads that share one long line.
  virtual void run(const Context& context, const LineJob<T>& job) const = 0;

  int64_t group = 1;
  int64_t work_size = 0;  ///< In T, a whole number of cache lines.
  int64_t bytes = 0;      ///< Of its tables.
};

template <class T>
using SharedTransform = std::shared_ptr<const LineTransform<T>>;

template <class T>
const FftKernelsOf<T>& kernels_of(Isa isa) {
  if constexpr (sizeof(T) == 4)
    return fft_kernels(isa).floats;
  else
    return fft_kernels(isa).doubles;
}

template <class T>
const T* parts_of(const std::vector<std::complex<T>>& numbers) {
  return reinterpret_cast<const T*>(numbers.data());
}

/// A line in each lane, with any strides. Null if the length has a large prime factor.
template <class T>
SharedTransform<T> direct_transform(int64_t length, Isa isa);
/// One line at a time, as a matrix. Null if the length has no two suitable factors.
template <class T>
SharedTransform<T> two_step_transform(int64_t length, Isa isa);
/// The fastest for contiguous lines.
template <class T>
SharedTransform<T> complex_transform(int64_t length, Isa isa);
/// From `length` reals to their bins, and back if the job is inverse.
template <class T>
SharedTransform<T> real_transform(int64_t length, Isa isa);

}  // namespace opsmith::ops::signal
