#pragma once

// Storing 8-bit codes, and comparing them as they are, in the compiler's own vectors.

#include <cstddef>
#include <cstdint>

#include "base/inline.h"
#include "simd/wide.h"

namespace opsmith::simd {

/// Stores the low byte of the first `count` lanes.
template <class V>
OPSMITH_INLINE void store_some_low_bytes(std::byte* to, typename V::Bits a, auto... count) {
  V::template store_codes<8>(reinterpret_cast<uint8_t*>(to), 0, V::bit_and(a, V::splat_bits(255)),
                             count...);
}

/// Stores the low byte of each lane of consecutive vectors. Some levels narrow several at a time.
template <class V>
OPSMITH_INLINE void store_low_bytes(std::byte* to, typename V::Bits a, auto... more) {
  if constexpr (requires { V::store_low_bytes(to, a, more...); }) {
    V::store_low_bytes(to, a, more...);
  } else if constexpr (sizeof...(more) == 3) {
    [&](auto b, auto c, auto d) OPSMITH_INLINE_LAMBDA {
      store_low_bytes<V>(to, a, b);
      store_low_bytes<V>(to + 2 * V::lanes(), c, d);
    }(more...);
  } else {
    store_some_low_bytes<V>(to, a);
    if constexpr (sizeof...(more) > 0) store_low_bytes<V>(to + V::lanes(), more...);
  }
}

/// Stores a[0], b[0], a[1], b[1], and so on.
template <class V>
OPSMITH_INLINE void store_alternately(uint32_t* to, typename V::Bits a, typename V::Bits b) {
  using Words = Wide<uint32_t, V::lanes()>;
  const auto x = __builtin_bit_cast(typename Words::Vector, a);
  const auto y = __builtin_bit_cast(typename Words::Vector, b);
  Words::store(to, Words::template zip<0>(x, y));
  Words::store(to + V::lanes(), Words::template zip<1>(x, y));
}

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
