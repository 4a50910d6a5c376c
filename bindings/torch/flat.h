#pragma once

// FBGEMM reads most lists through a pointer. So its callers pass them in any shape, and sometimes
// with entries to spare: TorchRec's total_num_blocks is [1, features].

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cstdint>

#include "bridge.h"
#include "ops/common/contiguous.h"

namespace opsmith::bindings {

/// A tensor's elements as a vector, in row-major order. An absent tensor stays absent.
class Flat : public ConstView {
 public:
  explicit Flat(const ConstView& view) : ConstView(view) {
    if (!view.present() || view.rank() == 1) return;
    elements_ = Contiguous(torch_context(), view);
    ConstView::operator=(elements_.flat());
  }
  explicit Flat(const Tensor& tensor) : Flat(view_of(tensor)) {}
  explicit Flat(const OptionalTensor& tensor) : Flat(view_of(tensor)) {}

  /// The first `count` elements. If there are fewer, all of them, for the operator to refuse.
  ConstView first(int64_t count) const {
    if (!present()) return {};
    return {data(), dtype(), {std::min(count, size(0))}, strides()};
  }

 private:
  Contiguous elements_;
};

/// FBGEMM casts offsets to integers, whatever their dtype.
inline Tensor as_offsets(const Tensor& offsets) {
  return is_index(view_of(offsets).dtype()) ? offsets
                                            : torch::stable::to(offsets, ScalarType::Long);
}

/// A newly allocated output as a vector.
inline View flat_output(const OptionalTensor& tensor) {
  const View view = mutable_view_of(tensor);
  return view.present() ? View(view.data(), view.dtype(), {view.elements()}) : view;
}

}  // namespace opsmith::bindings
