#pragma once

// Partial products as tiles of 8-bit codes.

#include <cstdint>

#include "base/half.h"
#include "base/unaligned.h"
#include "formats/int8.h"
#include "kernels/collective/kernels.h"
#include "kernels/formats/encode_values.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

OPSMITH_INLINE Minifloat wire_minifloat(NumberFormat format) {
  return format == NumberFormat::fp8_e4m3 ? Minifloat{8, 3, 7, 0x7e} : Minifloat{8, 2, 15, 0x7b};
}

/// Calls `body(first column, columns, byte offset)` for each tile.
OPSMITH_INLINE void for_each_tile(int64_t count, const auto& body) {
  for (int64_t first = 0, at = 0; first < count; first += tile_columns, at += compressed_tile_bytes)
    body(first, count - first < tile_columns ? count - first : tile_columns, at);
}

/// int8 takes the values as they are. In fp8, one that is not finite makes the whole tile NaN.
template <class V>
void encode_tile(NumberFormat format, const float* values, int64_t count, std::byte* tile) {
  if (format == NumberFormat::int8)
    return encode_codes<V, 8>(values, count, formats::Int8Format::traits, true, tile);
  const Minifloat fp8 = wire_minifloat(format);
  float low = 0;
  float high = 0;
  widen_range_of<V>(values, count, low, high);
  const float exact = (-low > high ? -low : high) / fp8.largest();
  const float scale = exact == 0 ? 1 : exact;
  write_unaligned(tile + tile_columns, scale);
  store_row<V, 8>(values, count, tile, [&](auto x) OPSMITH_INLINE_LAMBDA {
    return encode_minifloat<V>(fp8, V::div(x, V::splat(scale)));
  });
}

template <class V>
OPSMITH_INLINE auto decode_tile(NumberFormat format, const std::byte* tile, int64_t i,
                                auto... rest) {
  const auto codes = V::template load_codes<8>(reinterpret_cast<const uint8_t*>(tile), i, rest...);
  if (format == NumberFormat::int8)
    return V::convert(V::shift_right_signed(V::shift_left(codes, 24), 24));
  return V::mul(decode_minifloat<V>(wire_minifloat(format), codes),
                V::splat(read_unaligned<float>(tile + tile_columns)));
}

template <class V>
void compress(const TileCoding& coding, const float* values, int64_t count, std::byte* tiles) {
  for_each_tile(count, [=](int64_t first, int64_t columns, int64_t at) {
    if (coding.format != NumberFormat::int8)
      return encode_tile<V>(coding.format, values + first, columns, tiles + at);
    float scaled[tile_columns];
    simd::for_each_vector<V>(columns, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      V::store(scaled + i, V::div(V::load(values + first + i, rest...),
                                  V::load(coding.partial_scales + first + i, rest...)));
    });
    encode_tile<V>(coding.format, scaled, columns, tiles + at);
  });
}

template <class V>
void sum_compressed(const TileCoding& coding, const Terms& terms, int64_t count, std::byte* tiles) {
  for_each_tile(count, [=](int64_t first, int64_t columns, int64_t at) {
    float sums[tile_columns];
    simd::for_each_vector<V>(columns, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      auto sum = V::splat(0.0F);
      for (int64_t t = 0; t < terms.count; ++t)
        sum = V::add(
            sum, decode_tile<V>(coding.format, terms.first + t * terms.stride + at, i, rest...));
      if (coding.format == NumberFormat::int8) {
        sum = V::mul(sum, V::div(V::load(coding.partial_scales + first + i, rest...),
                                 V::load(coding.sum_scales + first + i, rest...)));
      }
      V::store(sums + i, sum);
    });
    encode_tile<V>(coding.format, sums, columns, tiles + at);
  });
}

template <class V>
void expand(const TileCoding& coding, const std::byte* tiles, int64_t count, std::byte* out,
            DType out_dtype) {
  with_float_type(out_dtype, [=]<class T>(T) {
    for_each_tile(count, [=](int64_t first, int64_t columns, int64_t at) {
      simd::for_each_vector<V>(columns, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
        auto value = decode_tile<V>(coding.format, tiles + at, i, rest...);
        if (coding.format == NumberFormat::int8)
          value = V::mul(value, V::load(coding.sum_scales + first + i, rest...));
        V::store(reinterpret_cast<T*>(out) + first + i, value, rest...);
      });
    });
  });
}

}  // namespace opsmith::OPSMITH_TARGET
