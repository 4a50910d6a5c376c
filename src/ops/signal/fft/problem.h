#pragma once

// What the CPU and the GPU share: the checks, the factors, and the order of the axes.

#include <cstdint>
#include <vector>

#include "base/check.h"
#include "opsmith/fft.h"
#include "opsmith/function_ref.h"

namespace opsmith::ops::signal {

/// 8s, a 4 or a 2, and then odd primes. Empty for 1, and for a prime factor above `largest`.
std::vector<int64_t> radices_of(int64_t length, int64_t largest);

/// The least multiple of `unit` from `length` on whose other factors are at most 7.
int64_t smooth_length(int64_t length, int64_t unit);

/// Transforms along one axis. A real view makes it a real transform.
struct AxisStep {
  ConstView from;
  View to;
  int axis;
  int number;  ///< Among the lengths.
  double scale;
};

/// The view with size 1 along the axis.
ConstView first_of_each_line(const ConstView& view, int axis);

class Problem {
 public:
  Problem(const Dims& lengths, DType signal);

  bool real() const { return signal_ == DType::float32 || signal_ == DType::float64; }
  bool single() const { return signal_ == DType::float32 || signal_ == DType::complex64; }
  const Dims& lengths() const { return lengths_; }

  /// Refuses operands of the wrong shape or type.
  void check(const ConstView& x, const View& out, const FftOptions& options) const;

  /// Checks the operands first. `allocate` gives memory that lasts until it returns.
  void for_each_axis(const ConstView& x, const View& out, const FftOptions& options,
                     FunctionRef<void*(int64_t)> allocate,
                     FunctionRef<void(const AxisStep&)> step) const;

 private:
  Dims lengths_;
  DType signal_;
};

}  // namespace opsmith::ops::signal
