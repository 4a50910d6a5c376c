#pragma once

#include <string_view>

#include "base/check.h"

namespace opsmith::ops::dense {

inline void check_input(const Check& check, std::string_view name, const ConstView& view,
                        const Dims& shape) {
  check.kernel_float(name, view);
  check.shape(name, view, shape);
}

inline void check_output(const Check& check, std::string_view name, const View& view,
                         const Dims& shape) {
  check_input(check, name, view, shape);
  check.contiguous_rows(name, view);
  check.writable(name, view);
}

}  // namespace opsmith::ops::dense
