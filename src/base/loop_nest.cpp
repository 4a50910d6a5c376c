#include "base/loop_nest.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>

namespace opsmith {

Dims memory_order(const ConstView& view) {
  Dims order;
  for (int axis = 0; axis < view.rank(); ++axis) {
    order.push_back(axis);
    const auto step = [&](int at) { return std::abs(view.stride(static_cast<int>(order[at]))); };
    for (int at = axis; at > 0 && step(at - 1) < step(at); --at)
      std::swap(order[at - 1], order[at]);
  }
  return order;
}

Dims dense_strides(const Dims& shape, const Dims& order) {
  Dims ordered;
  for (const int64_t axis : order) ordered.push_back(shape[static_cast<int>(axis)]);
  const Dims dense = ordered.contiguous_strides();
  Dims strides = shape;
  for (int i = 0; i < order.rank(); ++i) strides[static_cast<int>(order[i])] = dense[i];
  return strides;
}

template <int most_views>
BasicLoopNest<most_views>::BasicLoopNest(std::span<const ConstView> views) {
  const Dims order = memory_order(views[0]);
  for (int position = order.rank() - 1; position >= 0; --position) {
    const auto axis = static_cast<int>(order[position]);
    Loop loop{views[0].size(axis), {}};
    if (loop.size == 1) continue;
    bool continues = rank > 0;
    for (size_t v = 0; v < views.size(); ++v) {
      loop.strides[v] = views[v].byte_stride(axis);
      continues = continues && loop.strides[v] == loops[rank - 1].size * loops[rank - 1].strides[v];
    }
    if (continues) {
      loops[rank - 1].size *= loop.size;
    } else {
      loops[rank++] = loop;
    }
  }
}

template <int most_views>
int64_t BasicLoopNest<most_views>::turns(int first) const {
  int64_t product = 1;
  for (int i = first; i < rank; ++i) product *= loops[i].size;
  return product;
}

template <int most_views>
auto BasicLoopNest<most_views>::offsets(int first, int64_t turn) const -> Offsets {
  Offsets sums{};
  for (int i = first; i < rank; turn /= loops[i++].size) {
    for (size_t v = 0; v < sums.size(); ++v) sums[v] += turn % loops[i].size * loops[i].strides[v];
  }
  return sums;
}

template <int most_views>
void BasicLoopNest<most_views>::drop_innermost() {
  std::shift_left(loops.begin(), loops.end(), 1);
  loops.back() = {};
  --rank;
}

template struct BasicLoopNest<4>;
template struct BasicLoopNest<8>;

}  // namespace opsmith
