#pragma once

#include <cstdint>

#include "base/inline.h"
#include "kernels/random/philox.h"

namespace opsmith {

/// The Philox key of one table in one step. Step 0 is initialisation.
OPSMITH_INLINE PhiloxKey table_key(uint64_t seed, int64_t table, int64_t step) {
  const PhiloxBlock block(philox_key(seed), table, step);
  return {block.words[0], block.words[1]};
}

}  // namespace opsmith
