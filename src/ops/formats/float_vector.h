#pragma once

#include "base/check.h"
#include "kernels/formats/kernels.h"
#include "ops/common/contiguous.h"

namespace opsmith {

/// A checked argument of `size` float32, float16 or bfloat16, as contiguous float32.
class FloatVector {
 public:
  FloatVector(const Check& check, const Context& context, std::string_view name,
              const ConstView& view, int64_t size) {
    check.shape(name, view, {size});
    check.kernel_float(name, view);
    given_ = Contiguous(context, view);
    if (view.dtype() == DType::float32) return;
    widened_ = Buffer(4 * size);
    format_kernels(context.isa())
        .convert(given_.data(), view.dtype(), size, widened_.data(), DType::float32);
  }

  const float* data() const {
    return given_.dtype() == DType::float32 ? given_.as<float>() : widened_.data<float>();
  }

 private:
  Contiguous given_;
  Buffer widened_;
};

}  // namespace opsmith
