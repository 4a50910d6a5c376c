#pragma once

// Values inside packed rows, which may start at any byte.

#include "base/inline.h"

namespace opsmith {

template <class T>
OPSMITH_INLINE T read_unaligned(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
OPSMITH_INLINE void write_unaligned(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof(T));
}

}  // namespace opsmith
