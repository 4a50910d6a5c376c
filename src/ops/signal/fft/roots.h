#pragma once

#include <complex>
#include <cstdint>
#include <numbers>
#include <type_traits>
#include <vector>

namespace opsmith::ops::signal {

/// exp(-2 pi i k / n). Each is the product of two entries of short tables, in a type wider than T.
template <class T>
class Roots {
  using Exact = std::conditional_t<std::is_same_v<T, float>, double, long double>;

 public:
  explicit Roots(int64_t n) : n_(n) {
    while (int64_t{1} << 2 * shift_ < n) ++shift_;
    for (int64_t k = 0; k < int64_t{1} << shift_; ++k) {
      fine_.push_back(exactly(k));
      coarse_.push_back(exactly(k << shift_));
    }
  }

  std::complex<Exact> wide(int64_t k) const {
    k %= n_;
    const auto a = coarse_[k >> shift_], b = fine_[k & ((int64_t{1} << shift_) - 1)];
    return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
  }
  std::complex<T> operator[](int64_t k) const { return std::complex<T>(wide(k)); }

 private:
  /// From an angle within an eighth of a turn, so that quarter turns are exact.
  std::complex<Exact> exactly(int64_t k) const {
    const int64_t quarters = (8 * k + n_) / (2 * n_);
    const Exact angle = std::numbers::pi_v<Exact> / 2 * static_cast<Exact>(quarters * n_ - 4 * k) /
                        static_cast<Exact>(n_);
    std::complex<Exact> root(std::cos(angle), std::sin(angle));
    for (int64_t turn = 0; turn < quarters % 4; ++turn) root = {root.imag(), -root.real()};
    return root;
  }

  int64_t n_;
  int shift_ = 0;
  std::vector<std::complex<Exact>> fine_, coarse_;
};

}  // namespace opsmith::ops::signal
