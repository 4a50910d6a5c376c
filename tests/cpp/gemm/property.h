#pragma once

#include <cmath>
#include <complex>
#include <cstring>

#include "opsmith/gemm.h"
#include "support/testing.h"

namespace opsmith::test {

using Number = std::complex<double>;

/// A random matrix, stored by rows or by columns.
class Matrix {
 public:
  Matrix(Random& random, DType dtype, int64_t rows, int64_t columns)
      : reals_(dtype == DType::complex64 || dtype == DType::complex128 ? 2 : 1) {
    const DType real = dtype == DType::complex64    ? DType::float32
                       : dtype == DType::complex128 ? DType::float64
                                                    : dtype;
    const double range = dtype == DType::int8 || dtype == DType::int32 ? 128 : 1;
    array_ = random.uniform(real, {rows * columns * reals_}, -range - 0.99, range);
    view = {
        array_.data(), dtype, {rows, columns}, random.one_in(2) ? Dims{columns, 1} : Dims{1, rows}};
  }

  std::vector<Number> by_rows(bool conjugate = false) const {
    std::vector<Number> numbers;
    for (int64_t i = 0; i < view.elements(); ++i) {
      const int64_t at =
          reals_ * (i / view.size(1) * view.stride(0) + i % view.size(1) * view.stride(1));
      numbers.emplace_back(array_.get(at),
                           reals_ == 1 ? 0 : array_.get(at + 1) * (conjugate ? -1 : 1));
    }
    return numbers;
  }

  View view;

 private:
  int64_t reals_;
  Array array_;
};

/// Checks a random product against the error bound. `multiply(operands, options, again)` is called
/// twice, and must give the same bits.
void check_product(Random& random, int64_t size, const auto& multiply) {
  const DType dtype = random.pick({DType::float32, DType::float16, DType::bfloat16, DType::float64,
                                   DType::complex64, DType::complex128, DType::int8});
  const bool integers = dtype == DType::int8;
  const bool complex = dtype == DType::complex64 || dtype == DType::complex128;
  const DType out_dtype = integers              ? DType::int32
                          : size_of(dtype) == 2 ? random.float_dtype()
                                                : dtype;
  const int64_t m = size > 100 ? 70 : random.one_in(4) ? 1 : size;
  const int64_t n = size > 100 ? 200 : random.integer(0, 70);
  const int64_t k = random.one_in(4) ? random.integer(250, 600) : random.integer(0, 40);
  const Matrix a(random, dtype, m, k), b(random, dtype, k, n), c(random, out_dtype, m, n);
  const Matrix d(random, out_dtype, m, n), again(random, out_dtype, m, n);
  const GemmOptions options{{random.pick({1.0, 1.0, -2.0}), complex ? 0.5 : 0},
                            random.pick({0.0, 0.0, 3.0}),
                            random.one_in(2),
                            random.one_in(2)};
  multiply(GemmOperands{a.view, b.view, c.view, d.view}, options, false);
  const View same_layout(again.view.data(), out_dtype, d.view.shape(), d.view.strides());
  multiply(GemmOperands{a.view, b.view, c.view, same_layout}, options, true);
  ASSERT_EQ(std::memcmp(d.view.data(), again.view.data(), d.view.bytes()), 0);

  const auto left = a.by_rows(options.conjugate_a), right = b.by_rows(options.conjugate_b);
  const auto addend = c.by_rows(), actual = d.by_rows();
  const bool doubles = dtype == DType::float64 || dtype == DType::complex128;
  const double roundoff = integers ? 0 : (doubles ? 0x1p-52 : 0x1p-24) * (complex ? 4 : 1);
  for (int64_t i = 0; i < m * n; ++i) {
    Number sum = 0;
    for (int64_t l = 0; l < k; ++l) sum += left[i / n * k + l] * right[l * n + i % n];
    const Number exact = options.alpha * sum + options.beta * addend[i];
    const double stored =
        size_of(out_dtype) == 2 ? unit_roundoff(out_dtype) * std::abs(exact) + 0x1p-25 : 0;
    ASSERT_LE(std::abs(actual[i] - exact),
              static_cast<double>(k + 2) * roundoff * static_cast<double>(2 * k + 6) + stored)
        << name_of(dtype) << " " << m << "x" << n << "x" << k << " at " << i;
  }
}

}  // namespace opsmith::test
