#pragma once

#include <cstdint>

#include "base/inline.h"

namespace opsmith {

/// The first position in [begin, end) at which `reached` holds, or `end`. Once it holds, it must
/// hold at every later position.
template <class Predicate>
OPSMITH_INLINE int64_t first_position(int64_t begin, int64_t end, const Predicate& reached) {
  while (begin < end) {
    const int64_t middle = begin + (end - begin) / 2;
    if (reached(middle)) {
      end = middle;
    } else {
      begin = middle + 1;
    }
  }
  return begin;
}

}  // namespace opsmith
