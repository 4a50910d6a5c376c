#pragma once

#include <cstddef>
#include <cstdint>

#include "base/hash.h"
#include "simd/loops.h"

namespace opsmith {

/// Each lane has 64 bits of state. A step can be undone, so a change to one word is never lost,
/// and a multiplication lies between any two words, so two changes do not cancel by their pattern.
template <class V, class Bits>
OPSMITH_INLINE void absorb_words(const std::byte* words, Bits& front, Bits& back) {
  Bits high, low;
  V::mul_wide(V::bit_xor(front, V::load_bits(reinterpret_cast<const uint32_t*>(words))),
              0xD2511F53U, high, low);
  front = V::bit_xor(high, back);
  back = low;
}

template <class V>
uint64_t fingerprint(const std::byte* data, int64_t bytes) {
  // Four chains hide the multiplications' latency.
  const int64_t vector_bytes = 4 * V::lanes(), round_bytes = 4 * vector_bytes;
  auto f0 = V::splat_bits(0x9E3779B9U), f1 = f0, f2 = f0, f3 = f0;
  auto b0 = V::splat_bits(0xBB67AE85U), b1 = b0, b2 = b0, b3 = b0;
  const auto absorb_round = [&](const std::byte* words) OPSMITH_INLINE_LAMBDA {
    absorb_words<V>(words, f0, b0);
    absorb_words<V>(words + vector_bytes, f1, b1);
    absorb_words<V>(words + 2 * vector_bytes, f2, b2);
    absorb_words<V>(words + 3 * vector_bytes, f3, b3);
  };
  int64_t done = 0;
  for (; done + round_bytes <= bytes; done += round_bytes) absorb_round(data + done);
  if (done < bytes) {
    alignas(uint32_t) std::byte last[16 * simd::max_lanes] = {};
    __builtin_memcpy(last, data + done, bytes - done);
    absorb_round(last);
  }

  uint64_t hash = 0, place = 0;
  const auto fold = [&](auto front, auto back) OPSMITH_INLINE_LAMBDA {
    uint32_t fronts[simd::max_lanes], backs[simd::max_lanes];
    V::store_bits(fronts, front);
    V::store_bits(backs, back);
    for (int64_t lane = 0; lane < V::lanes(); ++lane)
      hash += mix64((uint64_t{fronts[lane]} << 32 | backs[lane]) + (place += 0x9e3779b97f4a7c15));
  };
  fold(f0, b0);
  fold(f1, b1);
  fold(f2, b2);
  fold(f3, b3);
  return hash;
}

}  // namespace opsmith
