#pragma once

#include <new>
#include <stdexcept>
#include <string>

namespace opsmith {

/// A `std::bad_alloc` that says what was asked for.
class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(const std::string& message) : message_(message) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  ///< Unlike a string, it is copied without allocating.
};

}  // namespace opsmith
