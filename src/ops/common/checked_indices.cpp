#include "ops/common/checked_indices.h"

#include "base/arithmetic.h"
#include "ops/common/index_scan.h"
#include "runtime/tasks.h"

namespace opsmith {

Contiguous checked_indices(const Check& check, const Context& context, std::string_view name,
                           const ConstView& view, int64_t limit) {
  check.index_vector(name, view);
  Contiguous checked(context, view);
  const IndexArray values = checked.indices();
  for_each_range(context, view.size(0), size_of(view.dtype()), [&](int64_t begin, int64_t end) {
    if (all_within(values, begin, end, 0, limit)) return;
    for (int64_t i = begin; i < end; ++i) {
      check.that(below(values[i], limit), "{}[{}] is {}, outside [0, {})", name, i, values[i],
                 limit);
    }
  });
  return checked;
}

Contiguous checked_offsets(const Check& check, const Context& context, std::string_view name,
                           const ConstView& view, int64_t last) {
  check.index_vector(name, view);
  const int64_t count = view.size(0);
  check.that(count > 0, "{} must not be empty", name);
  Contiguous checked(context, view);
  const IndexArray values = checked.indices();
  if (!ascending(context, values, count)) {
    check.that(values[0] >= 0, "{} must not be negative, but starts at {}", name, values[0]);
    for (int64_t i = 1; i < count; ++i) {
      check.that(values[i] >= values[i - 1], "{} must ascend, but entry {} is {}, after {}", name,
                 i, values[i], values[i - 1]);
    }
  }
  check.that(values[count - 1] <= last, "{} ends at {}, past the limit of {}", name,
             values[count - 1], last);
  return checked;
}

}  // namespace opsmith
