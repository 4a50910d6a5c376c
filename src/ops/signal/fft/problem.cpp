#include "ops/signal/fft/problem.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/arithmetic.h"
#include "base/loop_nest.h"

namespace opsmith::ops::signal {

std::vector<int64_t> radices_of(int64_t length, int64_t largest) {
  std::vector<int64_t> radices;
  const auto take = [&](int64_t radix) {
    for (; length % radix == 0; length /= radix) radices.push_back(radix);
  };
  take(8);
  take(4);
  if (length % 2 == 0 && !radices.empty() && radices.back() == 8) {
    radices.back() = 4;  // Two 4s are cheaper than an 8 and a 2.
    length *= 2;
    take(4);
  }
  take(2);
  for (int64_t radix = 3; radix <= largest; radix += 2) take(radix);
  return length == 1 ? radices : std::vector<int64_t>();
}

int64_t smooth_length(int64_t length, int64_t unit) {
  const int64_t least = divide_up(length, unit);
  int64_t best = std::numeric_limits<int64_t>::max();
  for (int64_t sevens = 1; sevens < 7 * least; sevens *= 7) {
    for (int64_t fives = sevens; fives < 5 * least; fives *= 5) {
      for (int64_t threes = fives; threes < 3 * least; threes *= 3) {
        int64_t product = threes;
        while (product < least) product *= 2;
        best = std::min(best, product);
      }
    }
  }
  return best * unit;
}

ConstView first_of_each_line(const ConstView& view, int axis) {
  Dims shape = view.shape();
  shape[axis] = 1;
  return {view.data(), view.dtype(), shape, view.strides()};
}

Problem::Problem(const Dims& lengths, DType signal) : lengths_(lengths), signal_(signal) {
  const Check check("fft");
  check.that(real() || signal == DType::complex64 || signal == DType::complex128,
             "a signal must be float32, float64, complex64 or complex128, got {}", signal);
  check.that(lengths.rank() > 0, "a transform needs at least one axis");
  for (const int64_t length : lengths)
    check.that(length >= 1 && length <= longest_fft, "each length must be from 1 to {}, got {}",
               longest_fft, lengths);
}

void Problem::check(const ConstView& x, const View& out, const FftOptions& options) const {
  const Check check("fft");
  const int count = lengths_.rank(), first = x.rank() - count, last = x.rank() - 1;
  check.that(first >= 0, "x of shape {} has fewer than {} axes", x.shape(), count);
  Dims shape = x.shape();
  for (int i = 0; i < count; ++i) shape[first + i] = lengths_[i];
  Dims bins = shape;
  if (real()) bins[last] = shape[last] / 2 + 1;
  const DType spectrum = single() ? DType::complex64 : DType::complex128;
  check.dtype("x", x, options.inverse ? spectrum : signal_);
  check.shape("x", x, options.inverse ? bins : shape);
  check.dtype("out", out, options.inverse ? signal_ : spectrum);
  check.shape("out", out, options.inverse ? shape : bins);
  check.writable("out", out);
}

void Problem::for_each_axis(const ConstView& x, const View& out, const FftOptions& options,
                            FunctionRef<void*(int64_t)> allocate,
                            FunctionRef<void(const AxisStep&)> step) const {
  check(x, out, options);
  if (out.elements() == 0) return;
  const int count = lengths_.rank(), first = x.rank() - count, last = x.rank() - 1;
  double points = 1;
  for (const int64_t length : lengths_) points *= static_cast<double>(length);
  const bool divides = (options.norm == FftNorm::backward) == options.inverse;
  const double scale = options.norm == FftNorm::ortho ? 1 / std::sqrt(points)
                       : divides                      ? 1 / points
                                                      : 1;
  if (!real() || !options.inverse) {
    step({x, out, last, count - 1, scale});
    for (int i = count - 2; i >= 0; --i) step({out, out, first + i, i, 1});
    return;
  }
  // The real axis comes last, and the spectrum is not ours to change.
  ConstView from = x;
  if (count > 1) {
    const View copy(allocate(x.bytes()), x.dtype(), x.shape(),
                    dense_strides(x.shape(), memory_order(out)));
    for (int i = 0; i < count - 1; ++i, from = copy) step({from, copy, first + i, i, 1});
  }
  step({from, out, last, count - 1, scale});
}

}  // namespace opsmith::ops::signal
