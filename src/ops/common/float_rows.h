#pragma once

// Lets a kernel that is written for float32 serve the 16-bit floats, through a worker's buffer.

#include <cstddef>
#include <cstdint>

#include "kernels/formats/kernels.h"

namespace opsmith {

class FloatRows {
 public:
  FloatRows(Isa isa, DType dtype) : convert_(format_kernels(isa).convert), dtype_(dtype) {}

  /// The values as float32: where they are, or else in `buffer`.
  const float* read(const std::byte* from, int64_t count, float* buffer) const {
    if (dtype_ == DType::float32) return reinterpret_cast<const float*>(from);
    convert_(from, dtype_, count, buffer, DType::float32);
    return buffer;
  }
  /// Where to put values that are meant for `to`. `commit` follows.
  float* draft(std::byte* to, float* buffer) const {
    return dtype_ == DType::float32 ? reinterpret_cast<float*>(to) : buffer;
  }
  void commit(const float* draft, int64_t count, std::byte* to) const {
    if (dtype_ != DType::float32) convert_(draft, DType::float32, count, to, dtype_);
  }

 private:
  decltype(FormatKernels::convert) convert_;
  DType dtype_;
};

}  // namespace opsmith
