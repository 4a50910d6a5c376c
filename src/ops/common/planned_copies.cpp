#include "ops/common/planned_copies.h"

#include "base/loop_nest.h"
#include "ops/common/contiguous.h"

namespace opsmith {

void add_copy(Planner& planner, const Array& from, const Array& to) {
  if (to.elements() == 0) return;
  // Tasks take slices of the outermost axis that is long enough to share out evenly.
  const Dims order = memory_order(to);
  int axis = -1;
  for (const int64_t candidate : order) {
    if (axis < 0 || to.size(static_cast<int>(candidate)) > to.size(axis))
      axis = static_cast<int>(candidate);
    if (to.size(axis) >= 4 * int64_t{planner.context().threads()}) break;
  }
  const int64_t slices = axis < 0 ? 1 : to.size(axis);
  planner.add_ranges(slices, 3 * to.bytes() / slices, 0,
                     [from, to, axis, serial = SerialContext(planner.isa())](
                         const Task& task, int64_t begin, int64_t end) {
                       const auto part = [&](const Array& array) {
                         const View whole = task.frame.view(array);
                         return axis < 0 ? whole : sliced(whole, axis, begin, end);
                       };
                       copy_elements(serial, part(from), part(to));
                     });
}

Array contiguous_input(Planner& planner, const Array& array, int first_axis) {
  if (!array.present() || array.contiguous(first_axis)) return array;
  const Array copy = planner.temporary(array.dtype(), array.shape());
  add_copy(planner, array, copy);
  return copy;
}

}  // namespace opsmith
