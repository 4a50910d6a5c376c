#pragma once

// Products of matrices with any strides. A transpose is a view with its strides exchanged.
// No result depends on the number of threads. linear.h has the products with packed weights.

#include <complex>
#include <cstdint>
#include <span>

#include "opsmith/plan.h"
#include "opsmith/view.h"

namespace opsmith {

struct GemmOptions {
  /// Real for real types, and whole numbers for integer ones.
  std::complex<double> alpha = 1;
  std::complex<double> beta = 0;
  bool conjugate_a = false;
  bool conjugate_b = false;
  /// `a` and `b` are int32, and each element is four int8 that follow one another along k.
  bool int8x4 = false;

  bool operator==(const GemmOptions&) const = default;
};

/// d = alpha * a * b + beta * c, for a [m, k], b [k, n], and c and d [m, n]. Each may also have a
/// leading batch axis; an input without one, or with a size of 1 there, is shared by the batch.
///
/// | a, b                       | c, d                       | Sums are  |
/// | float32, float16, bfloat16 | any of those               | float32   |
/// | float64, complex64 or 128  | the same                   | the same  |
/// | int8                       | int32                      | int32, wrapping |
///
/// If alpha is zero, `a` and `b` are not read. If beta is zero, `c` is not read and may be absent.
/// `d` may be `c` itself, and otherwise overlaps no input. Nothing between its elements is written.
void gemm(const Context& context, ConstView a, ConstView b, ConstView c, View d,
          const GemmOptions& options = {});

/// See plan.h. Inputs: a, b, c. Output: d.
Plan plan_gemm(const Context& context, ConstView a, ConstView b, ConstView c, View d,
               const GemmOptions& options = {});

struct GemmOperands {
  ConstView a, b, c;
  View d;
};

/// The same for matrices that lie anywhere, and may differ in shape. All are checked first.
void gemm_batch(const Context& context, std::span<const GemmOperands> batch,
                const GemmOptions& options = {});

}  // namespace opsmith
