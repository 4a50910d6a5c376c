#pragma once

// Elementwise sums and products of contiguous runs, in any type that has them.

#include <cstdint>

#include "base/check.h"
#include "kernels/sparse/kernels.h"

namespace opsmith::ops::sparse {

class Combiner {
 public:
  Combiner(const Check& check, Isa isa, DType dtype)
      : kernel_(sparse_kernels(isa).combine), dtype_(dtype) {
    check.that(is_kernel_float(dtype) || dtype == DType::float64 || is_index(dtype),
               "values must be floats, int32 or int64, got {}", dtype);
  }

  void operator()(const Combination& task) const {
    if (task.count == 0) return;
    if (is_kernel_float(dtype_)) return kernel_(dtype_, task);
    if (dtype_ == DType::float64) return plainly<double>(task);
    // Unsigned arithmetic wraps around, as PyTorch's integers do.
    dtype_ == DType::int64 ? plainly<uint64_t>(task) : plainly<uint32_t>(task);
  }

 private:
  template <class T>
  static void plainly(const Combination& task) {
    const auto at = [](const std::byte* array, int64_t i) {
      return array == nullptr ? T{0} : reinterpret_cast<const T*>(array)[i];
    };
    for (int64_t i = 0; i < task.count; ++i) {
      reinterpret_cast<T*>(task.out)[i] = task.multiplies
                                              ? at(task.a, i) * at(task.b, i)
                                              : at(task.a, i) + at(task.b, i) + at(task.c, i);
    }
  }

  decltype(SparseKernels::combine) kernel_;
  DType dtype_;
};

}  // namespace opsmith::ops::sparse
