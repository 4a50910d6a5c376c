#pragma once

// Checks of arrays that the vector kernels read or write as float32, float16 or bfloat16.

#include <string_view>

#include "base/check.h"

namespace opsmith {

inline void check_floats(const Check& check, std::string_view name, const ConstView& view,
                         const Dims& shape) {
  check.kernel_float(name, view);
  check.shape(name, view, shape);
}

inline void check_float_output(const Check& check, std::string_view name, const View& view,
                               const Dims& shape) {
  check_floats(check, name, view, shape);
  check.contiguous_rows(name, view);
  check.writable(name, view);
}

}  // namespace opsmith
