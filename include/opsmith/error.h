#pragma once

#include <stdexcept>

namespace opsmith {

/// Thrown for input that an operator refuses. The text names the operator, the argument and the
/// value. In-place arguments are left as they were.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace opsmith
