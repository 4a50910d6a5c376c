#pragma once

// Joining and cutting weights, which keep their codes. What is made from a deferred constant is
// deferred too.

#include <cstdint>
#include <vector>

#include "opsmith/graph.h"

namespace opsmith::graph {

/// Puts the rows of constants that are described alike one after another.
Constant stacked(const Context& context, std::vector<Constant> parts);

struct IndexRange {
  int64_t first;
  int64_t count;

  auto operator<=>(const IndexRange&) const = default;
};

/// The weights' rows are `groups` equal runs, such as the halves of a gate. This takes the same
/// `rows` of each.
Constant rows_of_weights(const Context& context, const Constant& weights, IndexRange rows,
                         int64_t groups = 1);

/// Where codes are cut, `columns.first` must be a multiple of this.
inline constexpr int64_t column_grain = 16;
Constant columns_of_weights(const Context& context, const Constant& weights, IndexRange columns);

}  // namespace opsmith::graph
