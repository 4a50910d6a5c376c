#include "ops/common/contiguous.h"

namespace opsmith {

Contiguous::Contiguous(const Context& context, const ConstView& view, int first_axis)
    : ConstView(view) {
  if (view.contiguous(first_axis)) return;
  copy_ = Buffer(view.bytes());
  const View copy(copy_.data(), view.dtype(), view.shape());
  copy_elements(context, view, copy);
  ConstView::operator=(copy);
}

ContiguousOutput::ContiguousOutput(const View& view) : View(view), place_(view) {
  if (view.contiguous()) return;
  copy_ = Buffer(view.bytes());
  View::operator=({copy_.data(), view.dtype(), view.shape()});
}

void ContiguousOutput::commit(const Context& context) const {
  if (data() != place_.data()) copy_elements(context, *this, place_);
}

}  // namespace opsmith
