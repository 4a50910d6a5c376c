#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/arguments.h"

namespace opsmith::gpu {

struct DrawFloats {
  uint64_t seed;
  uint64_t subsequence;
  uint64_t first_word;
  int64_t dropped;  ///< Elements before the first of `out`.
  double location;
  double scale;
  bool normal;
  bool exponentiate;
  std::byte* out;
  StridedLayout layout;
};

}  // namespace opsmith::gpu
