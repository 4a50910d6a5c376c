#include "ops/gemm/operands.h"

#include <cmath>

namespace opsmith::ops::gemm {
namespace {

void check_types(const Check& check, const GemmOperands& operands, const GemmOptions& options) {
  const auto& [a, b, c, d] = operands;
  check.that(a.dtype() == b.dtype(), "a and b must have one dtype, got {} and {}", a.dtype(),
             b.dtype());
  check.that(!options.int8x4 || a.dtype() == DType::int32, "int8x4 needs int32 inputs, got {}",
             a.dtype());
  const bool integers = options.int8x4 || a.dtype() == DType::int8;
  check.that(integers || is_kernel_float(a.dtype()) || a.dtype() == DType::float64 ||
                 is_complex(a.dtype()),
             "a and b must be float, complex or int8, got {}", a.dtype());
  const auto check_result = [&](std::string_view name, const ConstView& view) {
    if (is_kernel_float(a.dtype())) return check.kernel_float(name, view);
    check.dtype(name, view, integers ? DType::int32 : a.dtype());
  };
  check_result("the output", d);
  if (c.present()) check_result("c", c);
  for (const auto& [name, value] : {std::pair{"alpha", options.alpha}, {"beta", options.beta}}) {
    check.that(value.imag() == 0 || is_complex(a.dtype()), "{} must be real for {} matrices", name,
               a.dtype());
    check.that(!integers || (value.real() == std::rint(value.real()) && value.real() >= INT32_MIN &&
                             value.real() <= INT32_MAX),
               "{} must be an int32 for integer matrices, got {}", name, value.real());
  }
}

}  // namespace

void check_operands(const Check& check, const GemmOperands& operands, const GemmOptions& options) {
  const auto& [a, b, c, d] = operands;
  check.that(c.present() || options.beta == 0.0, "beta is not zero, so c is needed");
  check.that(d.rank() == 2 || d.rank() == 3,
             "the output must be a matrix or a batch of them, got shape {}", d.shape());
  const int64_t batch = d.rank() == 3 ? d.size(0) : 1;
  for (const auto& [name, view] : {std::pair{"a", &a}, {"b", &b}, {"c", &c}}) {
    if (view == &c && !c.present()) continue;
    check.that(
        view->rank() == 2 || (view->rank() == 3 && (view->size(0) == 1 || view->size(0) == batch)),
        "{} must be a matrix or a batch of {}, got shape {}", name, batch, view->shape());
  }
  const auto rows = [](const ConstView& view) { return view.size(view.rank() - 2); };
  const auto columns = [](const ConstView& view) { return view.size(view.rank() - 1); };
  check.that(columns(a) == rows(b), "a of shape {} cannot multiply b of shape {}", a.shape(),
             b.shape());
  for (const auto& [name, view] : {std::pair<const char*, ConstView>{"the output", d}, {"c", c}}) {
    check.that(!view.present() || (rows(view) == rows(a) && columns(view) == columns(b)),
               "{} must have {} rows and {} columns, got shape {}", name, rows(a), columns(b),
               view.shape());
  }
  // Matrices of a strided batch may be interleaved in any way that keeps them apart.
  if (d.elements() > 0) check.writable("the output", matrix_at(d, 0));
  check.that(batch <= 1 || d.stride(0) != 0 || d.elements() == 0,
             "the output must not overlap itself, got strides {}", d.strides());
  check_types(check, operands, options);
}

void check_batch(std::span<const GemmOperands> batch, const GemmOptions& options) {
  for (size_t i = 0; i < batch.size(); ++i) {
    try {
      check_operands(Check("gemm_batch"), batch[i], options);
    } catch (const Error& error) {
      throw Error(format_text("{}, in product {}", error.what(), i));
    }
  }
}

}  // namespace opsmith::ops::gemm
