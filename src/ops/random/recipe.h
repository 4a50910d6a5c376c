#pragma once

#include <optional>

#include "base/check.h"
#include "kernels/random/kernels.h"

namespace opsmith::ops::random {

/// Which words a draw reads, and for floats what it makes of them. It has checked its arguments.
struct Recipe {
  Recipe(const Check& check, const RandomStream& from, const Distribution& distribution,
         const View& out);

  std::optional<Variates> variates;
  int64_t element_bytes;  ///< Of the stream.
  /// A normal number at an odd place is the second of a pair, whose first is made and dropped.
  int64_t dropped = 0;
  uint64_t first_word;
  uint64_t next_offset;
};

}  // namespace opsmith::ops::random
