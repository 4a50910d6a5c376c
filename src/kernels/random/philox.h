#pragma once

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), one block per lane.

#include <cstdint>

#include "base/inline.h"
#include "simd/loops.h"
#include "simd/portable.h"

namespace opsmith {

struct PhiloxKey {
  uint32_t low;
  uint32_t high;

  OPSMITH_INLINE PhiloxKey of_round(uint32_t round) const {
    return {low + round * 0x9E3779B9U, high + round * 0xBB67AE85U};
  }
};

inline constexpr uint32_t philox_rounds = 10;

template <class V, class Bits>
OPSMITH_INLINE void philox_round(PhiloxKey key, Bits& c0, Bits& c1, Bits& c2, Bits& c3) {
  Bits high0, low0, high2, low2;
  V::mul_wide(c0, 0xD2511F53U, high0, low0);
  V::mul_wide(c2, 0xCD9E8D57U, high2, low2);
  c0 = V::bit_xor(high2, V::bit_xor(c1, V::splat_bits(key.low)));
  c2 = V::bit_xor(high0, V::bit_xor(c3, V::splat_bits(key.high)));
  c1 = low2;
  c3 = low0;
}

/// Replaces the counter (c0, c1, c2, c3) with its four random words.
template <class V, class Bits>
OPSMITH_INLINE void philox(PhiloxKey key, Bits& c0, Bits& c1, Bits& c2, Bits& c3) {
  for (uint32_t round = 0; round < philox_rounds; ++round) {
    philox_round<V>(key.of_round(round), c0, c1, c2, c3);
  }
}

/// One block of the stream that `philox_subsequences` describes.
struct PhiloxBlock {
  OPSMITH_INLINE PhiloxBlock(PhiloxKey key, uint64_t subsequence, uint64_t block) {
    using V = simd::Portable<1>;
    auto c0 = V::splat_bits(static_cast<uint32_t>(block));
    auto c1 = V::splat_bits(static_cast<uint32_t>(block >> 32));
    auto c2 = V::splat_bits(static_cast<uint32_t>(subsequence));
    auto c3 = V::splat_bits(static_cast<uint32_t>(subsequence >> 32));
    philox<V>(key, c0, c1, c2, c3);
    words[0] = c0.lane[0];
    words[1] = c1.lane[0];
    words[2] = c2.lane[0];
    words[3] = c3.lane[0];
  }

  uint32_t words[4];
};

OPSMITH_INLINE PhiloxKey philox_key(uint64_t seed) {
  return {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)};
}

/// The most blocks that `philox_subsequences` computes at once, on any level.
inline constexpr int64_t philox_group_limit = 2 * simd::max_lanes;

/// Writes the first `blocks` blocks of each of `count` subsequences to `out`, one after another.
/// Block j of subsequence s has the counter (j, 0, low half of s, high half of s).
/// `out` needs room for `philox_group_limit` blocks more.
template <class V, class SubsequenceAt>
void philox_subsequences(PhiloxKey key, const SubsequenceAt& subsequence_at, int64_t count,
                         int64_t blocks, uint32_t* out) {
  // Two vectors at a time: a round is one chain of dependent multiplications.
  const int64_t group = 2 * V::lanes();
  uint32_t block_numbers[philox_group_limit];
  uint32_t lows[philox_group_limit];
  uint32_t highs[philox_group_limit];
  for (int64_t i = 0, block = 0; i < count; out += 4 * group) {
    for (int64_t lane = 0; lane < group; ++lane) {
      const uint64_t subsequence = subsequence_at(i < count ? i : count - 1);
      block_numbers[lane] = static_cast<uint32_t>(block);
      lows[lane] = static_cast<uint32_t>(subsequence);
      highs[lane] = static_cast<uint32_t>(subsequence >> 32);
      if (++block == blocks) {
        block = 0;
        ++i;
      }
    }
    auto a0 = V::load_bits(block_numbers), b0 = V::load_bits(block_numbers + V::lanes());
    auto a1 = V::splat_bits(0), b1 = V::splat_bits(0);
    auto a2 = V::load_bits(lows), b2 = V::load_bits(lows + V::lanes());
    auto a3 = V::load_bits(highs), b3 = V::load_bits(highs + V::lanes());
    for (uint32_t round = 0; round < philox_rounds; ++round) {
      philox_round<V>(key.of_round(round), a0, a1, a2, a3);
      philox_round<V>(key.of_round(round), b0, b1, b2, b3);
    }
    V::store_interleaved(out, a0, a1, a2, a3);
    V::store_interleaved(out + 4 * V::lanes(), b0, b1, b2, b3);
  }
}

}  // namespace opsmith
