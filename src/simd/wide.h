#pragma once

// The compiler's own vectors, for kernels that are mostly shuffles or that serve two precisions.

#include <cstdint>
#include <utility>

#include "base/inline.h"

namespace opsmith::simd {

template <class T, int width>
struct Wide {
  using Vector [[gnu::vector_size(sizeof(T) * width)]] = T;
  static constexpr int lanes = width;

  OPSMITH_INLINE static Vector load(const T* from) {
    Vector a;
    __builtin_memcpy(&a, from, sizeof a);
    return a;
  }
  OPSMITH_INLINE static void store(T* to, Vector a) { __builtin_memcpy(to, &a, sizeof a); }

  /// Lane i is lane `pick(i)` of `a` followed by `b`.
  template <class Pick>
  OPSMITH_INLINE static Vector shuffle(Vector a, Vector b, Pick /*pick*/) {
    return [&]<int... i>(std::integer_sequence<int, i...>) OPSMITH_INLINE_LAMBDA {
      return __builtin_shufflevector(a, b, Pick{}(i)...);
    }(std::make_integer_sequence<int, width>{});
  }

  /// Alternates runs of `run` lanes from one half of `a` and of `b`, within groups of `group`
  /// lanes.
  template <int half, int run = 1, int group = width>
  OPSMITH_INLINE static Vector zip(Vector a, Vector b) {
    if constexpr (width == 1) return half == 0 ? a : b;
    return shuffle(a, b, [](int i) {
      const int within = i % group;
      return i - within + half * group / 2 + within / (2 * run) * run + within % run +
             within / run % 2 * width;
    });
  }
  /// The even (`which` is 0) or the odd lanes of `a` followed by `b`.
  template <int which>
  OPSMITH_INLINE static Vector unzip(Vector a, Vector b) {
    return shuffle(a, b, [](int i) { return 2 * i + which; });
  }

  /// Calls `put(i, column i)` for the square whose rows are `row(i)`.
  OPSMITH_INLINE static void transpose(const auto& row, const auto& put) {
    // First within 16 bytes, where shuffles are cheapest, and then those blocks.
    constexpr int block = 16 / sizeof(T) < width ? 16 / sizeof(T) : width;
    Vector rows[width];
#pragma GCC unroll 16
    for (int i = 0; i < width; ++i) rows[i] = row(i);
    zip_rows<1, block>(rows);
    zip_rows<block, width>(rows);
#pragma GCC unroll 16
    for (int i = 0; i < width; ++i) put(i, rows[i]);
  }

 private:
  /// Zipping the first half of n rows with the second, log2(n) times, transposes them.
  template <int run, int group>
  OPSMITH_INLINE static void zip_rows(Vector (&rows)[width]) {
#pragma GCC unroll 4
    for (int done = run; done < group; done *= 2) {
      Vector zipped[width];
#pragma GCC unroll 16
      for (int i = 0; i < width; ++i) {
        const int within = i % group;
        const int first = i - within + within / (2 * run) * run + within % run;
        const Vector a = rows[first], b = rows[(first + group / 2) % width];
        zipped[i] = within / run % 2 == 0 ? zip<0, run, group>(a, b) : zip<1, run, group>(a, b);
      }
#pragma GCC unroll 16
      for (int i = 0; i < width; ++i) rows[i] = zipped[i];
    }
  }
};

}  // namespace opsmith::simd
