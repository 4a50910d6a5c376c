#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "opsmith/view.h"

namespace opsmith {

/// The fewest loops that visit some views of one shape, innermost first, in the order of the
/// first view's memory. Loops past `rank` have one turn. `most_views` is 4 or 8.
template <int most_views>
struct BasicLoopNest {
  using Offsets = std::array<int64_t, most_views>;  ///< In bytes, for each view.
  struct Loop {
    int64_t size = 1;
    Offsets strides{};
  };

  BasicLoopNest() = default;
  explicit BasicLoopNest(std::span<const ConstView> views);

  /// Of the loops from `first` on, together.
  int64_t turns(int first) const;
  Offsets offsets(int first, int64_t turn) const;
  void drop_innermost();

  std::array<Loop, max_rank> loops;
  int rank = 0;
};
using LoopNest = BasicLoopNest<4>;

/// The view with its axes in another order: axis i is `order[i]` of the old.
template <class Void>
BasicView<Void> permuted(const BasicView<Void>& view, const Dims& order) {
  if (!view.present()) return view;
  Dims shape, strides;
  for (const int64_t axis : order) {
    shape.push_back(view.size(static_cast<int>(axis)));
    strides.push_back(view.stride(static_cast<int>(axis)));
  }
  return {view.data(), view.dtype(), shape, strides};
}

/// The part of a view from `first` up to `last` along one axis.
template <class Void>
BasicView<Void> sliced(const BasicView<Void>& view, int axis, int64_t first, int64_t last) {
  Dims shape = view.shape();
  shape[axis] = last - first;
  return {view.template as<std::byte>() + first * view.byte_stride(axis), view.dtype(), shape,
          view.strides()};
}

/// The view's axes from the longest stride to the shortest.
Dims memory_order(const ConstView& view);

/// The strides of an array with no gaps whose axes lie in memory in this order.
Dims dense_strides(const Dims& shape, const Dims& order);

}  // namespace opsmith
