#include "base/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/arithmetic.h"

namespace opsmith {
namespace {

/// The distances that can be covered by walking along the axes of some arrays.
class Walks {
 public:
  /// The bytes within an element count as one more axis.
  void add(const ConstView& view) {
    add_axis(1, size_of(view.dtype()) - 1);
    for (int axis = 0; axis < view.rank(); ++axis)
      add_axis(std::abs(view.byte_stride(axis)), view.size(axis) - 1);
  }

  /// Tries each number of steps along the longest stride that leaves a rest within the others'
  /// reach. Slices of one array leave only one or two such numbers at each stride.
  bool may_cover(int64_t distance, int axis = 0) {
    if (axis == count_) return distance == 0;
    if (--tries_left_ < 0) return true;
    const auto [stride, most_steps] = axes_[axis];
    int64_t reach = 0;
    for (int finer = axis + 1; finer < count_; ++finer)
      reach += axes_[finer].stride * axes_[finer].most_steps;
    const int64_t last = std::min(most_steps, distance / stride);
    for (int64_t steps = divide_up(std::max<int64_t>(distance - reach, 0), stride); steps <= last;
         ++steps) {
      if (may_cover(distance - steps * stride, axis + 1)) return true;
    }
    return false;
  }

 private:
  struct Axis {
    int64_t stride;
    int64_t most_steps;
  };

  void add_axis(int64_t stride, int64_t most_steps) {
    if (stride == 0 || most_steps == 0) return;
    int at = 0;
    while (at < count_ && axes_[at].stride > stride) ++at;
    if (at == count_ || axes_[at].stride != stride) {
      for (int later = count_++; later > at; --later) axes_[later] = axes_[later - 1];
      axes_[at] = {stride, 0};
    }
    axes_[at].most_steps += most_steps;
  }

  std::array<Axis, 2 * max_rank + 1> axes_;  ///< From the longest stride to the shortest.
  int count_ = 0;
  int64_t tries_left_ = 1 << 16;
};

}  // namespace

Extent extent_of(const ConstView& view) {
  if (view.elements() == 0) return {};
  const auto first = reinterpret_cast<uintptr_t>(view.data());
  const int64_t size = size_of(view.dtype());
  Extent extent{first, first + static_cast<uintptr_t>(size)};
  for (int axis = 0; axis < view.rank(); ++axis) {
    const int64_t span = (view.size(axis) - 1) * view.stride(axis) * size;
    (span < 0 ? extent.begin : extent.end) += static_cast<uintptr_t>(span);
  }
  return extent;
}

bool overlap(const ConstView& a, const ConstView& b) {
  const Extent of_a = extent_of(a), of_b = extent_of(b);
  if (of_a.end <= of_b.begin || of_b.end <= of_a.begin) return false;
  // They meet if a walk up from a's lowest byte and one down from b's highest cover the distance.
  Walks walks;
  walks.add(a);
  walks.add(b);
  return walks.may_cover(static_cast<int64_t>(of_b.end - 1 - of_a.begin));
}

void check_apart(const Check& check, std::initializer_list<NamedView> outputs,
                 std::initializer_list<NamedView> inputs) {
  const auto check_pair = [&](const NamedView& a, const NamedView& b) {
    check.that(!overlap(a.view, b.view), "{} must not overlap {}", a.name, b.name);
  };
  for (const NamedView* output = outputs.begin(); output != outputs.end(); ++output) {
    for (const NamedView* later = output + 1; later != outputs.end(); ++later)
      check_pair(*output, *later);
    for (const NamedView& input : inputs) check_pair(*output, input);
  }
}

}  // namespace opsmith
