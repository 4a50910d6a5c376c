#pragma once

// Putting both operands of an integer product into the words that its microkernel reads.

#include <cstdint>

#include "base/arithmetic.h"
#include "base/unaligned.h"
#include "formats/table.h"
#include "kernels/gemm/byte_matrices.h"
#include "kernels/gemm/panel.h"
#include "simd/bytes.h"

namespace opsmith::OPSMITH_TARGET {

/// Calls `body(Format{})` for a format of 4 or 8 bits whose values are small integers.
OPSMITH_INLINE void with_integer_decoder(NumberFormat packed_as, const auto& body) {
  formats::with_decoder(packed_as, [&]<class Format>(Format format) OPSMITH_INLINE_LAMBDA {
    if constexpr (Format::traits.largest_integer > 0 && !Format::traits.has_planes()) body(format);
  });
}

/// The even (`which` is 0) or odd signed bytes, as halves.
template <class V>
OPSMITH_INLINE auto halves_of(typename V::Bits bytes, int which) {
  return V::shift_halves_right_signed(which == 0 ? V::shift_left(bytes, 8) : bytes, 8);
}

template <class V, class Format, bool halves>
OPSMITH_INLINE void expand_codes_as(const uint32_t* words, int64_t count, uint32_t* to) {
  constexpr int quads = 8 / Format::traits.bits;
  constexpr int steps = halves ? 2 * quads : quads;
  for (int64_t row = 0; row < count; ++row) {
    simd::unrolled<panel_vectors<V>>([&](auto vector) OPSMITH_INLINE_LAMBDA {
      const auto word = V::load_bits(words + row * panel_columns<V>() + vector * V::lanes());
      simd::unrolled<steps>([&](auto step) OPSMITH_INLINE_LAMBDA {
        auto bytes = word;
        if constexpr (quads > 1)
          bytes = Format::template signed_bytes<V>(
              formats::nibbles_of<V>(word, halves ? step / 2 : step));
        V::store_bits(to + (row * steps + step) * panel_columns<V>() + vector * V::lanes(),
                      halves ? halves_of<V>(bytes, step % 2) : bytes);
      });
    });
  }
  if constexpr (has_byte_matrices<V>) pair_steps<V>(to, count * steps);
}

template <class V>
void expand_codes(NumberFormat packed_as, const uint32_t* words, int64_t count,
                  const Microkernel& kernel, uint32_t* to) {
  with_integer_decoder(packed_as, [&]<class Format>(Format) {
    if constexpr (!simd::has_quads<V>) {
      if (kernel.words == Words::halves) return expand_codes_as<V, Format, true>(words, count, to);
    }
    expand_codes_as<V, Format, false>(words, count, to);
  });
}

template <class V>
void expand_scales(const StoredPanel& given, int64_t run, float unit, float* scales,
                   float* shifts) {
  const StoredPanel panel = given;
  int64_t group = panel.first / panel.scales.group_size;
  int64_t group_end = (group + 1) * panel.scales.group_size - panel.first;
  for (int64_t k = 0, at = 0; k < panel.count; k += run) {
    if (k == group_end) {
      ++group;
      group_end += panel.scales.group_size;
    }
    for (int vector = 0; vector < panel_vectors<V>; ++vector, at += V::lanes()) {
      const auto scale = V::mul(
          load_scales<V>(panel.scales.scales, panel.scales.dtype, group, vector), V::splat(unit));
      V::store(scales + at, scale);
      if (shifts != nullptr)
        V::store(shifts + at, V::mul(load_offsets<V>(panel, group, vector), scale));
    }
  }
}

/// Of each word's four codes, the even ones go to one word of halves and the odd ones to the next.
template <class V>
OPSMITH_INLINE void widen_left(const std::byte* from, int64_t count, bool is_signed,
                               std::byte* to) {
  constexpr int64_t block = 4 * V::lanes();
  const auto widen = [&](const std::byte* bytes, std::byte* halves) OPSMITH_INLINE_LAMBDA {
    const auto word = V::load_bits(reinterpret_cast<const uint32_t*>(bytes));
    const auto mask = V::splat_bits(is_signed ? 0xffffffff : 0x00ff00ff);
    simd::store_alternately<V>(reinterpret_cast<uint32_t*>(halves),
                               V::bit_and(halves_of<V>(word, 0), mask),
                               V::bit_and(halves_of<V>(word, 1), mask));
  };
  int64_t k = 0;
  for (; k + block <= count; k += block) widen(from + k, to + 2 * k);
  if (k == count && k % 8 == 0) return;
  std::byte bytes[4 * simd::max_lanes] = {}, halves[8 * simd::max_lanes] = {};
  __builtin_memcpy(bytes, from + k, count - k);
  widen(bytes, halves);
  __builtin_memcpy(to + 2 * k, halves, 2 * (round_up(count, 8) - k));
}

template <class V>
void arrange_left(const std::byte* from, int64_t count, bool is_signed, Words words,
                  std::byte* to) {
  if (words == Words::halves) return widen_left<V>(from, count, is_signed, to);
  const uint32_t flip = is_signed == (words == Words::signed_bytes) ? 0 : 0x80808080;
  int64_t k = flip == 0 && from == to ? count : 0;
  for (; k + 4 * V::lanes() <= count; k += 4 * V::lanes()) {
    V::store_bits(
        reinterpret_cast<uint32_t*>(to + k),
        V::bit_xor(V::load_bits(reinterpret_cast<const uint32_t*>(from + k)), V::splat_bits(flip)));
  }
  for (; k + 4 <= count; k += 4) write_unaligned(to + k, read_unaligned<uint32_t>(from + k) ^ flip);
  for (; k < count; ++k) to[k] = static_cast<std::byte>(static_cast<uint8_t>(from[k]) ^ flip);
  for (; k % 8 != 0; ++k) to[k] = std::byte{0};
}

template <class V>
int32_t sum_runs(const std::byte* bytes, int64_t count, bool is_signed, int64_t run,
                 float* totals) {
  // Signed bytes are made unsigned, so that none borrows from its neighbour in a word.
  const uint64_t flip = is_signed ? 0x8080808080808080 : 0;
  uint32_t total = 0;
  for (int64_t first = 0; first < count; first += run) {
    const int64_t last = first + run < count ? first + run : count;
    // Four sums of at most 64 bytes each, which one multiplication then adds.
    uint64_t fours = 0;
    for (int64_t k = first; k < last; k += 8) {
      const uint64_t eight = read_unaligned<uint64_t>(bytes + k) ^ flip;
      fours += (eight & 0x00ff00ff00ff00ff) + (eight >> 8 & 0x00ff00ff00ff00ff);
    }
    const auto sum = static_cast<int32_t>(fours * 0x0001000100010001 >> 48) -
                     static_cast<int32_t>(is_signed ? 128 * (last - first) : 0);
    if (totals != nullptr) *totals++ = static_cast<float>(sum);
    total += sum;
  }
  return static_cast<int32_t>(total);
}

}  // namespace opsmith::OPSMITH_TARGET
