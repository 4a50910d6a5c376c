#pragma once

// One left row times packed integers. Each code is needed once, so it is decoded in registers.

#include <cstdint>
#include <utility>

#include "kernels/gemm/integer_operands.h"
#include "kernels/gemm/steps.h"

namespace opsmith::OPSMITH_TARGET {

// A packed word feeds one or two steps. With two, each has sums of its own, which hides their
// latency, and keeps 32 products of 4-bit codes within int16.

template <class V, class Step>
struct ByteRowDecoder {
  static constexpr int depth = 4;
  static constexpr int steps = Step::words == Words::halves ? 2 : 1;
  static constexpr float unit = 1;

  // Masking is cheaper than extending a sign, so a code is read as the high byte of its half. A run
  // has at most 256 codes, whose sums still fit when they are 256 times too large.
  OPSMITH_INLINE static auto add(auto sums, const std::byte* left, auto word, int which) {
    if constexpr (steps == 2)
      word = V::bit_and(which == 0 ? V::shift_left(word, 8) : word, V::splat_bits(0xff00ff00));
    return Step::add(sums, Step::left(left), word);
  }
  OPSMITH_INLINE static auto total(auto first, auto second) {
    if constexpr (steps == 1) return first;
    return V::add_bits(V::shift_right_signed(first, 8), V::shift_right_signed(second, 8));
  }
};

template <class V, class Format>
struct NibbleRowDecoder {
  static constexpr int depth = 8;
  static constexpr int steps = 2;
  static constexpr float unit = Format::traits.unit;

  OPSMITH_INLINE static auto add(auto sums, const std::byte* left, auto word, int which) {
    const auto codes = Format::template unsigned_bytes<V>(formats::nibbles_of<V>(word, which));
    const auto bytes = simd::load_factor<V>(reinterpret_cast<const uint32_t*>(left));
    if constexpr (simd::has_quads<V>)
      return V::add_byte_quads(sums, codes, bytes);
    else
      return V::add_nibble_pairs(sums, codes, bytes);
  }
  OPSMITH_INLINE static auto total(auto first, auto second) {
    if constexpr (simd::has_quads<V>)
      return V::add_bits(first, second);
    else
      return V::add_bits(simd::sum_half_pairs<V>(first), simd::sum_half_pairs<V>(second));
  }
};

template <class V, class Decoder, int... vector>
[[gnu::noinline]] void multiply_row_with(const IntegerRow row,
                                         std::integer_sequence<int, vector...> /*vectors*/) {
  const StoredPanel& panel = row.right;
  const bool scaled = panel.scales.scales != nullptr;
  const uint32_t* words = panel.words;
  const std::byte* left = row.left;
  const float* left_totals = row.totals;
  int64_t group = 0, group_end = panel.scales.group_size;
  [&](auto... totals) OPSMITH_INLINE_LAMBDA {
    for (int64_t k = 0; k < panel.count;) {
      const int64_t end = k + row.run < panel.count ? k + row.run : panel.count;
      [&](auto... firsts) OPSMITH_INLINE_LAMBDA {
        [&](auto... seconds) OPSMITH_INLINE_LAMBDA {
          for (; k < end;
               k += Decoder::depth, words += panel_columns<V>(), left += 4 * Decoder::steps) {
            prefetch_stream<V>(words);
            ((firsts = Decoder::add(firsts, left, V::load_bits(words + vector * V::lanes()), 0)),
             ...);
            if constexpr (Decoder::steps == 2)
              ((seconds =
                    Decoder::add(seconds, left + 4, V::load_bits(words + vector * V::lanes()), 1)),
               ...);
          }
          ((firsts = Decoder::total(firsts, seconds)), ...);
        }((void(vector), V::splat_bits(0))...);
        const auto add_run = [&](auto total, auto sums, int v) OPSMITH_INLINE_LAMBDA {
          if (!scaled) return V::as_float(V::add_bits(V::as_bits(total), sums));
          auto value = V::convert(sums);
          if (left_totals != nullptr)
            value = V::fma(V::splat(*left_totals), load_offsets<V>(panel, group, v), value);
          return V::fma(value, load_scales<V>(panel.scales.scales, panel.scales.dtype, group, v),
                        total);
        };
        ((totals = add_run(totals, firsts, vector)), ...);
      }((void(vector), V::splat_bits(0))...);
      if (left_totals != nullptr) ++left_totals;
      if (k == group_end) {
        ++group;
        group_end += panel.scales.group_size;
      }
    }
    if (scaled && Decoder::unit != 1) ((totals = V::mul(totals, V::splat(Decoder::unit))), ...);
    (V::store(reinterpret_cast<float*>(row.sums) + vector * V::lanes(), totals), ...);
  }((void(vector), V::splat(0.0F))...);
}

template <class V>
void multiply_integer_row(const IntegerRow& row) {
  constexpr auto vectors = std::make_integer_sequence<int, panel_vectors<V>>{};
  with_integer_decoder(row.right.packed_as, [&]<class Format>(Format) {
    if constexpr (Format::traits.bits == 4) {
      multiply_row_with<V, NibbleRowDecoder<V, Format>>(row, vectors);
    } else if constexpr (simd::has_quads<V>) {
      multiply_row_with<V, ByteRowDecoder<V, QuadsStep<V>>>(row, vectors);
    } else {
      if constexpr (simd::has_small_quads<V>) {
        if (row.words != Words::halves)
          return multiply_row_with<V, ByteRowDecoder<V, SmallQuadsStep<V>>>(row, vectors);
      }
      multiply_row_with<V, ByteRowDecoder<V, HalvesStep<V>>>(row, vectors);
    }
  });
}

}  // namespace opsmith::OPSMITH_TARGET
