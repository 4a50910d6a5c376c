#pragma once

// Comparing 8-bit codes as they are, in the compiler's own vectors.

#include <cstddef>
#include <cstdint>

#include "base/inline.h"

namespace opsmith::simd {

/// As many bytes as a vector of floats holds, or at least 16.
template <class V>
struct Bytes {
  static constexpr int64_t count = V::lanes() < 4 ? 16 : 4 * V::lanes();
  using Vector [[gnu::vector_size(count)]] = uint8_t;

  /// Calls `body(i, type)` for vectors that cover `size` bytes. The last may overlap the one before
  /// it. If there is less than one, the type is a narrower vector or a byte.
  OPSMITH_INLINE static void cover(int64_t size, const auto& body) {
    using Narrow [[gnu::vector_size(16)]] = uint8_t;
    const auto in = [&]<class T>(const T* type) OPSMITH_INLINE_LAMBDA {
      const int64_t last = size - static_cast<int64_t>(sizeof(T));
      for (int64_t i = 0; i < size; i += sizeof(T)) body(i < last ? i : last, type);
    };
    if (size >= count) return in(static_cast<const Vector*>(nullptr));
    if (size >= 16) return in(static_cast<const Narrow*>(nullptr));
    in(static_cast<const uint8_t*>(nullptr));
  }
};

}  // namespace opsmith::simd
