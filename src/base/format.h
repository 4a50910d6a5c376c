#pragma once

// A minimal stand-in for std::format, which g++ 12 lacks.

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "opsmith/view.h"

namespace opsmith {

inline std::string to_text(std::string_view text) { return std::string(text); }
inline std::string to_text(std::integral auto value) { return std::to_string(value); }
inline std::string to_text(DType dtype) { return std::string(name_of(dtype)); }
std::string to_text(double value);
std::string to_text(const Dims& dims);

/// Replaces each `{}` in `pattern` with the next of `values`.
std::string substitute(std::string_view pattern, std::initializer_list<std::string> values);

template <class... Values>
std::string format_text(std::string_view pattern, const Values&... values) {
  return substitute(pattern, {to_text(values)...});
}

}  // namespace opsmith
