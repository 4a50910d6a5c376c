#pragma once

#include <cstdint>

#include "base/half.h"
#include "kernels/gemm/kernels.h"

namespace opsmith::OPSMITH_TARGET {

/// The width of a packed panel, and so of the tiles that read one. It leaves registers for six rows
/// of sums, a row of the panel, a left word and a product.
template <class V>
inline constexpr int panel_vectors = V::registers / 8;

template <class V>
OPSMITH_INLINE constexpr int64_t panel_columns() {
  return panel_vectors<V> * V::lanes();
}

/// One vector of a group's scales or offsets.
template <class V>
OPSMITH_INLINE auto load_scales(const std::byte* array, DType dtype, int64_t group, int vector) {
  const int64_t first = group * panel_columns<V>() + vector * V::lanes();
  if (dtype == DType::uint8) {
    // Code 0 is 2^-127, a subnormal. Code 255 is NaN, which infinity becomes when times zero.
    const auto codes = V::template load_codes<8>(reinterpret_cast<const uint8_t*>(array), first);
    const auto power = V::as_float(V::max_bits(V::shift_left(codes, 23), V::splat_bits(1 << 22)));
    return V::fma(power, V::splat(0.0F), power);
  }
  return with_float_type(dtype, [&]<class T>(T) OPSMITH_INLINE_LAMBDA {
    return V::load(reinterpret_cast<const T*>(array) + first);
  });
}

/// The same for any panel's scales or, with `of_offsets`, its offsets.
template <class V>
OPSMITH_INLINE auto load_group(const PanelScales& scales, bool of_offsets, int64_t group,
                               int vector) {
  const std::byte* array = of_offsets ? scales.offsets : scales.scales;
  if (scales.factors == nullptr) return load_scales<V>(array, scales.dtype, group, vector);
  const auto codes = V::template load_codes<8>(reinterpret_cast<const uint8_t*>(array),
                                               group * panel_columns<V>() + vector * V::lanes());
  const int64_t row =
      (group >> scales.factor_shift) * (scales.offsets != nullptr ? 2 : 1) + (of_offsets ? 1 : 0);
  return V::mul(V::convert(V::shift_right_signed(V::shift_left(codes, 24), 24)),
                V::load(scales.factors + row * panel_columns<V>() + vector * V::lanes()));
}

/// One vector of what a group's codes gain before they are scaled: the panel's shift, and any
/// offsets that are not added afterwards.
template <class V>
OPSMITH_INLINE auto load_offsets(const StoredPanel& panel, int64_t group, int vector) {
  if (panel.scales.offsets == nullptr || panel.scales.adds_offsets) return V::splat(panel.shift);
  return V::add(load_group<V>(panel.scales, true, group, vector), V::splat(panel.shift));
}

/// Under `CodeOrder::split_planes`: the other bits of the eight codes from `k` on, which is counted
/// from the start of the panel, as `planar_codes_of` takes them.
template <class V, int bits>
OPSMITH_INLINE auto load_highs(const uint32_t* highs, int64_t k, int vector) {
  const int64_t bit = (k >> 2) * (bits - 4);
  return V::shift_right(V::load_bits(highs + (bit >> 3) * panel_columns<V>() + vector * V::lanes()),
                        static_cast<int>(bit & 7));
}

/// How far ahead of a single row's product its weights are prefetched, in bytes.
inline constexpr int64_t stream_distance = 3072;

/// Prefetches what a stream that is at this row of words will need.
template <class V>
OPSMITH_INLINE void prefetch_stream(const void* words) {
  for (int64_t line = 0; line < panel_columns<V>() * 4; line += 64) {
    __builtin_prefetch(static_cast<const char*>(words) + stream_distance + line);
  }
}

}  // namespace opsmith::OPSMITH_TARGET
