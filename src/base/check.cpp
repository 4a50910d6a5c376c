#include "base/check.h"

#include <cstdlib>
#include <utility>

namespace opsmith {

void Check::rank(std::string_view name, const ConstView& view, int rank) const {
  that(view.present(), "{} is missing", name);
  that(view.rank() == rank, "{} must be {}-dimensional, got shape {}", name, rank, view.shape());
}

void Check::shape(std::string_view name, const ConstView& view, const Dims& shape) const {
  that(view.present(), "{} is missing", name);
  that(view.shape() == shape, "{} must have shape {}, got {}", name, shape, view.shape());
}

void Check::dtype(std::string_view name, const ConstView& view, DType dtype) const {
  that(view.dtype() == dtype, "{} must be {}, got {}", name, dtype, view.dtype());
}

void Check::kernel_float(std::string_view name, const ConstView& view) const {
  that(is_kernel_float(view.dtype()), "{} must be float32, float16 or bfloat16, got {}", name,
       view.dtype());
}

void Check::index_dtype(std::string_view name, const ConstView& view) const {
  that(is_index(view.dtype()), "{} must be int32 or int64, got {}", name, view.dtype());
}

void Check::index_vector(std::string_view name, const ConstView& view) const {
  rank(name, view, 1);
  index_dtype(name, view);
}

void Check::addresses(DType dtype, int64_t count) const {
  that(dtype == DType::int64 || count - 1 <= INT32_MAX,
       "positions among {} elements overflow int32", count);
}

void Check::code(std::string_view name, DType dtype, std::string_view value_name,
                 int64_t value) const {
  that(is_code(dtype), "{} must be int8 or uint8, got {}", name, dtype);
  const int64_t first = dtype == DType::int8 ? -128 : 0;
  that(value >= first && value < first + 256, "{} is {}, which is not a {}", value_name, value,
       dtype);
}

void Check::bounds(float min, float max) const {
  that(min <= max, "min must be at most max, got {} and {}", min, max);
}

void Check::contiguous_rows(std::string_view name, const ConstView& view) const {
  that(view.contiguous(view.rank() - 1), "{} must have contiguous rows, got strides {}", name,
       view.strides());
}

void Check::has_address(std::string_view name, const ConstView& view) const {
  that(view.data() != nullptr || view.elements() == 0, "the address of {} is null", name);
}

void Check::writable(std::string_view name, const ConstView& view) const {
  if (view.elements() == 0 || view.contiguous()) return;
  // Each axis has to step over all that the finer ones span.
  for (int axis = 0; axis < view.rank(); ++axis) {
    const std::pair step{std::abs(view.stride(axis)), axis};
    int64_t span = 0;
    for (int other = 0; other < view.rank(); ++other) {
      if (std::pair{std::abs(view.stride(other)), other} < step)
        span += (view.size(other) - 1) * std::abs(view.stride(other));
    }
    that(view.size(axis) == 1 || step.first > span,
         "{} must not overlap itself, got shape {} and strides {}", name, view.shape(),
         view.strides());
  }
}

void Check::output(std::string_view name, const ConstView& view, DType expected_dtype,
                   const Dims& expected_shape) const {
  shape(name, view, expected_shape);
  dtype(name, view, expected_dtype);
  that(view.contiguous(), "{} must be contiguous, got strides {}", name, view.strides());
}

}  // namespace opsmith
