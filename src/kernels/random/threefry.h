#pragma once

// Threefry with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011).

#include <cstdint>
#include <type_traits>

#include "simd/loops.h"

namespace opsmith {

/// Replaces a counter with its random words.
template <class Word, int n>
OPSMITH_INLINE void threefry(Word (&x)[n], const std::type_identity_t<Word[n]>& key) {
  constexpr int bits = 8 * sizeof(Word);
  constexpr int rotations[2][2][16] = {
      {{13, 15, 26, 6, 17, 29, 16, 24}, {16, 42, 12, 31, 16, 32, 24, 21}},
      {{10, 26, 11, 21, 13, 27, 23, 5, 6, 20, 17, 11, 25, 10, 18, 20},
       {14, 16, 52, 57, 23, 40, 5, 37, 25, 33, 46, 12, 58, 22, 32, 32}}};
  Word schedule[n + 1];
  schedule[n] = static_cast<Word>(0x1BD11BDAA9FC1A22 >> (64 - bits));
  simd::unrolled<n>([&](auto i) OPSMITH_INLINE_LAMBDA {
    schedule[n] ^= schedule[i] = key[i];
    x[i] += key[i];
  });
  simd::unrolled<20>([&](auto round) OPSMITH_INLINE_LAMBDA {
    simd::unrolled<n / 2>([&](auto pair) OPSMITH_INLINE_LAMBDA {
      const int a = 2 * pair, b = (a + 1 + 2 * round) % n;
      const int by = rotations[n / 4][bits / 64][round % 8 * (n / 2) + pair];
      x[a] += x[b];
      x[b] = (x[b] << by | x[b] >> (bits - by)) ^ x[a];
    });
    if (round % 4 != 3) return;
    const int injection = round / 4 + 1;
    simd::unrolled<n>([&](auto i)
                          OPSMITH_INLINE_LAMBDA { x[i] += schedule[(injection + i) % (n + 1)]; });
    x[n - 1] += injection;
  });
}

}  // namespace opsmith
