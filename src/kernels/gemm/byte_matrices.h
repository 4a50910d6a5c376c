#pragma once

// Integer tiles on a level that multiplies 2 x 8 by 8 x 2 bytes in one instruction. That takes two
// steps at once, and a vector of sums is two rows of two columns instead of one row of four.

#include <cstdint>

#include "base/unaligned.h"
#include "kernels/gemm/panel.h"
#include "simd/loops.h"
#include "simd/wide.h"

namespace opsmith::OPSMITH_TARGET {

template <class V>
concept has_byte_matrices = requires(typename V::Bits a) { V::add_byte_matrices(a, a, a); };

/// Brings each column's words of two steps together, in place.
template <class V>
OPSMITH_INLINE void pair_steps(uint32_t* panel, int64_t steps) {
  using Words = typename V::Words;
  for (; steps >= 2; steps -= 2, panel += 2 * panel_columns<V>()) {
    for (uint32_t* at = panel; at != panel + panel_columns<V>(); at += V::lanes()) {
      const auto first = V::load_bits(at), second = V::load_bits(at + panel_columns<V>());
      V::store_bits(at, Words::template zip<0>(first, second));
      V::store_bits(at + panel_columns<V>(), Words::template zip<1>(first, second));
    }
  }
}

/// A tile's sums while they are in that form. `left(row)` is where a row's next bytes are.
template <class V, int rows, int vectors>
class ByteMatrices {
 public:
  OPSMITH_INLINE explicit ByteMatrices(auto... sums) : sums_{sums...} { exchange_halves(); }

  OPSMITH_INLINE void add_two_steps(const auto& left, const uint32_t* right) {
    add(left, [&](int vector, auto half) OPSMITH_INLINE_LAMBDA {
      return V::load_bits(right + half * panel_columns<V>() + vector * V::lanes());
    });
  }
  OPSMITH_INLINE void finish(auto&... sums) {
    exchange_halves();
    int number = 0;
    ((sums = sums_[number++]), ...);
  }

 private:
  using Bits = typename V::Bits;
  using Words = typename V::Words;
  static constexpr int pairs = (rows + 1) / 2;

  OPSMITH_INLINE void add(const auto& left, const auto& columns) {
    Bits two_rows[pairs];
    simd::unrolled<pairs>([&](int pair) OPSMITH_INLINE_LAMBDA {
      two_rows[pair] = Bits(typename simd::Wide<uint64_t, 2>::Vector{
          read_unaligned<uint64_t>(left(2 * pair)),
          2 * pair + 1 < rows ? read_unaligned<uint64_t>(left(2 * pair + 1)) : 0});
    });
    simd::unrolled<2 * vectors>([&](auto i) OPSMITH_INLINE_LAMBDA {
      const Bits two_columns = columns(i % vectors, simd::Constant<i / vectors>{});
      simd::unrolled<pairs>([&](int pair) OPSMITH_INLINE_LAMBDA {
        Bits& sums = sums_[2 * pair * vectors + i];
        sums = V::add_byte_matrices(sums, two_rows[pair], two_columns);
      });
    });
  }

  /// It is its own inverse.
  OPSMITH_INLINE void exchange_halves() {
    simd::unrolled<pairs * vectors>([&](int i) OPSMITH_INLINE_LAMBDA {
      Bits& upper = sums_[i + i / vectors * vectors];
      Bits& lower = sums_[i + i / vectors * vectors + vectors];
      const Bits first = Words::template zip<0, 2>(upper, lower);
      lower = Words::template zip<1, 2>(upper, lower);
      upper = first;
    });
  }

  Bits sums_[2 * pairs * vectors];
};

}  // namespace opsmith::OPSMITH_TARGET
