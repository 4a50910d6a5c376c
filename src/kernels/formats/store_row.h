#pragma once

#include <cstddef>
#include <cstdint>

#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

/// Stores `encode(vector)` for each vector of a row.
template <class V, int bits, class Element>
OPSMITH_INLINE void store_row(const Element* row, int64_t width, std::byte* to,
                              const auto& encode) {
  simd::for_each_vector<V>(width, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
    auto codes = encode(V::load(row + i, rest...));
    ((codes = V::as_bits(V::first_from(V::as_float(codes), rest, V::splat(0.0F)))), ...);
    V::template store_codes<bits>(reinterpret_cast<uint8_t*>(to), i, codes, rest...);
  });
}

}  // namespace opsmith::OPSMITH_TARGET
