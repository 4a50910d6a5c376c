#pragma once

// The tests in this folder enumerate sizes on both sides of every place where an operator changes
// its path. Random shapes miss a fault that needs several sizes to line up.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>
#include <span>

#include "kernels/gemm/kernels.h"
#include "support/testing.h"

namespace opsmith::test {

/// Every size from `first` to `last`, and each of `edges` with its two neighbours.
inline std::set<int64_t> sizes(int64_t first, int64_t last, std::initializer_list<int64_t> edges) {
  std::set<int64_t> all;
  for (int64_t size = first; size <= last; ++size) all.insert(size);
  for (const int64_t edge : edges)
    all.insert({std::max(edge - 1, first), std::max(edge, first), edge + 1});
  return all;
}

inline int64_t lanes_of(Isa isa) { return float_kernels(isa).float32.lanes; }

/// Whole numbers from `-most` to `most`. Their sums are exact in any order, so a result must equal
/// the oracle's.
inline Array whole_numbers(Random& random, DType dtype, const Dims& shape, int64_t most) {
  Array array(dtype, shape);
  for (int64_t i = 0; i < array.elements(); ++i)
    array.set(i, static_cast<double>(random.integer(-most, most)));
  return array;
}

/// The last `rows` rows of a contiguous matrix, which still end at its unreadable page.
inline View last_rows(const Array& matrix, int64_t rows) {
  const int64_t skipped = (matrix.size(0) - rows) * matrix.byte_stride(0);
  return {
      static_cast<void*>(matrix.as<std::byte>() + skipped), matrix.dtype(), {rows, matrix.size(1)}};
}

/// Room for one output after another, since mapping pages for each would take most of the time.
/// An output ends at an unreadable page, and has a marked margin before it.
class Outputs {
 public:
  Outputs(DType dtype, int64_t most) : memory_(dtype, Dims{most + margin}) {}

  /// Starts an output of `count` elements, all marked, and returns its address.
  void* next(int64_t count) {
    first_ = memory_.elements() - count;
    std::memset(at(-margin), 0xff, (count + margin) * size_of(memory_.dtype()));
    return at(0);
  }
  View next(const Dims& shape) { return {next(shape.product()), memory_.dtype(), shape}; }

  double get(int64_t i) const { return memory_.get(first_ + i); }
  bool marked(int64_t first, int64_t last) const {
    return std::all_of(at(first), at(last), [](std::byte byte) { return byte == std::byte{0xff}; });
  }
  bool margin_is_intact() const { return marked(-margin, 0); }

  /// Whether the output is `exact`, within these errors, and nothing before it was written.
  testing::AssertionResult holds(std::span<const double> exact, double absolute = 0,
                                 double relative = 0) const {
    if (!margin_is_intact()) return testing::AssertionFailure() << "it wrote before its output";
    for (int64_t i = 0; i < std::ssize(exact); ++i) {
      if (!(std::abs(get(i) - exact[i]) <= absolute + relative * std::abs(exact[i])))
        return testing::AssertionFailure()
               << "element " << i << " is " << get(i) << ", not " << exact[i];
    }
    return testing::AssertionSuccess();
  }

 private:
  static constexpr int64_t margin = 16;
  std::byte* at(int64_t i) const {
    return memory_.as<std::byte>() + (first_ + i) * size_of(memory_.dtype());
  }

  Array memory_;
  int64_t first_ = 0;
};

}  // namespace opsmith::test
