#pragma once

#include <algorithm>
#include <cstdint>

#include "base/search.h"
#include "runtime/tasks.h"

namespace opsmith::ops::serving {

/// Calls `body(feature, begin, end)` on the threads, for ranges that cover positions [0, count).
/// Feature f holds those from `start_of(f)` to `start_of(f + 1)`, which ascend. Positions before
/// the first have feature -1, and those after the last have feature `features`.
template <class Start, class Body>
void for_each_feature_range(const Context& context, int64_t count, int64_t item_cost,
                            int64_t features, const Start& start_of, const Body& body) {
  for_each_range(context, count, item_cost, [&](int64_t begin, int64_t end) {
    int64_t next = first_position(0, features + 1, [&](int64_t f) { return start_of(f) > begin; });
    for (; begin < end; ++next) {
      const int64_t stop = next > features ? end : std::min(end, start_of(next));
      body(next - 1, begin, stop);
      begin = stop;
    }
  });
}

}  // namespace opsmith::ops::serving
