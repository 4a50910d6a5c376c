#pragma once

// The finalisers of MurmurHash3. FBGEMM's hash tables and caches are laid out by them.

#include <cstdint>

#include "base/inline.h"

namespace opsmith {

OPSMITH_INLINE uint32_t mix32(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bU;
  x = (x ^ (x >> 13)) * 0xc2b2ae35U;
  return x ^ (x >> 16);
}

OPSMITH_INLINE uint64_t mix64(uint64_t x) {
  x = (x ^ (x >> 33)) * 0xff51afd7ed558ccdULL;
  x = (x ^ (x >> 33)) * 0xc4ceb9fe1a85ec53ULL;
  return x ^ (x >> 33);
}

}  // namespace opsmith
