#pragma once

// Whether arrays share memory.

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "base/check.h"

namespace opsmith {

/// The addresses from an array's lowest byte to just past its highest, gaps included.
struct Extent {
  uintptr_t begin = 0;
  uintptr_t end = 0;
};
Extent extent_of(const ConstView& view);

/// Whether some byte is in an element of both. Arrays that interleave, such as two columns of one
/// matrix, do not overlap. Strides so irregular that the search gives up count as overlapping.
bool overlap(const ConstView& a, const ConstView& b);

struct NamedView {
  std::string_view name;
  const ConstView& view;
};

/// Refuses an output that overlaps another output, or an input.
void check_apart(const Check& check, std::initializer_list<NamedView> outputs,
                 std::initializer_list<NamedView> inputs);

}  // namespace opsmith
