#pragma once

#include <string_view>

#include "base/format.h"
#include "opsmith/error.h"
#include "opsmith/view.h"

namespace opsmith {

inline bool is_index(DType dtype) { return dtype == DType::int32 || dtype == DType::int64; }

/// Whether vector kernels can load the type as float32.
inline bool is_kernel_float(DType dtype) {
  return dtype == DType::float32 || dtype == DType::float16 || dtype == DType::bfloat16;
}

inline bool is_complex(DType dtype) {
  return dtype == DType::complex64 || dtype == DType::complex128;
}

inline bool is_code(DType dtype) { return dtype == DType::int8 || dtype == DType::uint8; }

/// Validates the arguments of one operator. Text is built only on failure.
class Check {
 public:
  explicit Check(std::string_view operator_name) : operator_name_(operator_name) {}

  template <class... Values>
  void that(bool condition, std::string_view pattern, const Values&... values) const {
    if (!condition) [[unlikely]] {
      fail(pattern, values...);
    }
  }

  template <class... Values>
  [[noreturn, gnu::cold, gnu::noinline]] void fail(std::string_view pattern,
                                                   const Values&... values) const {
    throw Error(message(pattern, values...));
  }

  template <class... Values>
  std::string message(std::string_view pattern, const Values&... values) const {
    return format_text("{}: {}", operator_name_, format_text(pattern, values...));
  }

  void rank(std::string_view name, const ConstView& view, int rank) const;
  void shape(std::string_view name, const ConstView& view, const Dims& shape) const;
  void dtype(std::string_view name, const ConstView& view, DType dtype) const;
  /// An array that is read now, or is borrowed, has an address.
  void has_address(std::string_view name, const ConstView& view) const;
  void kernel_float(std::string_view name, const ConstView& view) const;
  void index_dtype(std::string_view name, const ConstView& view) const;
  /// One dimension of int32 or int64.
  void index_vector(std::string_view name, const ConstView& view) const;
  /// An index type that can hold every position among `count` elements.
  void addresses(DType dtype, int64_t count) const;
  /// int8 or uint8, and a value that it holds.
  void code(std::string_view name, DType dtype, std::string_view value_name, int64_t value) const;
  /// The bounds of a clamp are in order, and neither is NaN.
  void bounds(float min, float max) const;
  void contiguous_rows(std::string_view name, const ConstView& view) const;
  /// No two elements share memory. An absent view passes.
  void writable(std::string_view name, const ConstView& view) const;
  /// A contiguous array of this type and shape.
  void output(std::string_view name, const ConstView& view, DType dtype, const Dims& shape) const;

 private:
  std::string_view operator_name_;
};

}  // namespace opsmith
