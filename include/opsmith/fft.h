#pragma once

// Discrete Fourier transforms of any length, in O(N log N). No result depends on the threads.

#include <cstdint>
#include <memory>

#include "opsmith/context.h"
#include "opsmith/view.h"

namespace opsmith {

/// The direction whose result is divided by N. `ortho` divides both by its square root.
enum class FftNorm : uint8_t { backward, ortho, forward };

struct FftOptions {
  bool inverse = false;
  FftNorm norm = FftNorm::backward;
};

inline constexpr int64_t longest_fft = int64_t{1} << 30;

/// The tables for transforms of one shape. It is never changed, so threads can share it.
class FftPlan {
 public:
  /// `signal` is complex64 or complex128, or float32 or float64 for a real transform. The plan's
  /// kernels are those of `isa`, whatever a context's.
  FftPlan(const Dims& lengths, DType signal, Isa isa = default_isa());

  /// Transforms the last axes of `x`, one for each length. Those before them are a batch. Any
  /// strides work, so other axes are a view with its axes permuted. Gaps are never written.
  ///
  /// A real signal's spectrum has N / 2 + 1 bins on its last axis. The inverse ignores the
  /// imaginary parts that a real signal cannot have.
  ///
  /// `out` may be `x`. For a real transform in place, each row starts where its bins do.
  /// Otherwise the two must not overlap, and `x` is preserved.
  void run(const Context& context, ConstView x, View out, const FftOptions& options = {}) const;

  /// The memory that its tables take.
  int64_t bytes() const;

 private:
  struct Axes;
  std::shared_ptr<const Axes> axes_;
};

}  // namespace opsmith
