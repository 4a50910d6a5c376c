#include "graph/slot.h"

#include <algorithm>

#include "base/loop_nest.h"
#include "ops/elementwise/operands.h"

namespace opsmith::graph {

Dims Slot::order() const {
  return without_repeats().shape() == shape() ? memory_order(layout) : natural_order(rank());
}

Slot Slot::permuted(const Dims& order) const {
  return {opsmith::permuted(layout, order), codes, storage, offset};
}

Slot Slot::sliced(int axis, int64_t first, int64_t count, int64_t step) const {
  Dims sizes = shape(), strides = layout.strides();
  sizes[axis] = count;
  if (count > 1) strides[axis] *= step;
  return {{nullptr, layout.dtype(), sizes, strides},
          codes,
          storage,
          sizes.product() == 0 ? offset : offset + first * layout.byte_stride(axis)};
}

Slot Slot::expanded(const Dims& shape) const {
  return {ops::elementwise::broadcast(Check("expand"), "x", layout, shape), codes, storage, offset};
}

// Old axes that follow one another in memory form a run, which new axes may divide in any way.
std::optional<Slot> Slot::reshaped(const Dims& shape) const {
  Dims strides = shape.contiguous_strides();
  if (!layout.contiguous()) {
    int old = rank() - 1;
    int64_t left = 1, stride = 1;
    for (int axis = shape.rank() - 1; axis >= 0; --axis) {
      for (; left % shape[axis] != 0; --old) {
        if (layout.size(old) == 1) continue;
        if (left == 1) stride = layout.stride(old);
        if (layout.stride(old) != stride * left) return {};
        left *= layout.size(old);
      }
      strides[axis] = stride;
      stride *= shape[axis];
      left /= shape[axis];
    }
  }
  return Slot{{nullptr, layout.dtype(), shape, strides}, codes, storage, offset};
}

Slot Slot::without_repeats() const {
  Slot slot = *this;
  for (int axis = 0; axis < rank(); ++axis) {
    if (layout.stride(axis) == 0 && layout.size(axis) > 1) slot = slot.sliced(axis, 0, 1);
  }
  return slot;
}

Dims natural_order(int rank) { return order_ending_with(rank, {}); }

Dims order_ending_with(int rank, std::span<const int64_t> last) {
  Dims order;
  for (const bool moved : {false, true}) {
    for (int axis = 0; axis < rank; ++axis) {
      if ((std::ranges::count(last, axis) > 0) == moved) order.push_back(axis);
    }
  }
  return order;
}

Dims order_starting_with(int64_t first, const Dims& order) {
  Dims moved{first};
  for (const int64_t axis : order) {
    if (axis != first) moved.push_back(axis);
  }
  return moved;
}

Dims inverse_order(const Dims& order) {
  Dims inverse = order;
  for (int axis = 0; axis < order.rank(); ++axis) inverse[static_cast<int>(order[axis])] = axis;
  return inverse;
}

}  // namespace opsmith::graph
