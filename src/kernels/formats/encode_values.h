#pragma once

// Floats to the codes of number_formats.h.

#include <cstdint>

#include "base/half.h"
#include "formats/minifloat.h"
#include "kernels/formats/kernels.h"
#include "kernels/formats/store_row.h"
#include "simd/bytes.h"

namespace opsmith::OPSMITH_TARGET {

template <class V, int bits>
OPSMITH_INLINE void encode_codes(const float* values, int64_t count, const FormatTraits& format,
                                 bool saturate, std::byte* out) {
  if (format.kind == FormatKind::integer) {
    return store_row<V, bits>(
        values, count, out,
        [low = format.lowest, high = format.highest](auto x) OPSMITH_INLINE_LAMBDA {
          const auto clamped = V::min(V::max(x, V::splat(low)), V::splat(high));
          return V::bit_and(V::round(clamped), V::splat_bits((1 << bits) - 1));
        });
  }
  // The code after the largest finite one is NaN or infinity, so overflowing is saturating to it.
  Minifloat fields = format.fields;
  fields.largest_code += format.has_nan && !saturate ? 1 : 0;
  store_row<V, bits>(values, count, out,
                     [&](auto x) OPSMITH_INLINE_LAMBDA { return encode_minifloat<V>(fields, x); });
  if (!format.has_nan) return;
  auto* codes = reinterpret_cast<uint8_t*>(out);
  for (int64_t i = 0; i < count; ++i) codes[i] |= __builtin_isnan(values[i]) ? 0x7f : 0;
}

/// For 5 and 6 bits. Codes are made one to a byte, and then packed.
template <class V>
void encode_across_bytes(const float* values, int64_t count, const FormatTraits& format,
                         std::byte* out) {
  constexpr int64_t piece = 256;
  uint32_t waiting = 0;
  int held = 0;
  for (int64_t first = 0; first < count; first += piece) {
    std::byte codes[piece];
    const int64_t some = count - first < piece ? count - first : piece;
    encode_codes<V, 8>(values + first, some, format, true, codes);
    for (int64_t i = 0; i < some; ++i) {
      waiting |= (static_cast<uint32_t>(codes[i]) & ((1U << format.bits) - 1)) << held;
      for (held += format.bits; held >= 8; held -= 8, waiting >>= 8)
        *out++ = static_cast<std::byte>(waiting);
    }
  }
  if (held > 0) *out = static_cast<std::byte>(waiting);
}

template <class V>
void encode_values(const float* values, int64_t count, const FormatTraits& format, bool saturate,
                   std::byte* out) {
  if (format.encode != nullptr) {
    for (int64_t i = 0; i < count; ++i) out[i] = std::byte{format.encode(values[i], saturate)};
  } else if (format.order == CodeOrder::split_planes) {
    encode_across_bytes<V>(values, count, format, out);
  } else if (format.bits == 4) {
    encode_codes<V, 4>(values, count, format, saturate, out);
  } else {
    encode_codes<V, 8>(values, count, format, saturate, out);
  }
}

template <class V, class Element>
OPSMITH_INLINE void widen_range_of(const Element* values, int64_t count, float& low, float& high) {
  // Two sets of bounds, because one would wait out the latency of each comparison.
  auto least = V::splat(low), other_least = least;
  auto greatest = V::splat(high), other_greatest = greatest;
  auto poison = V::splat(0.0F);
  const auto widen = [&](auto x, auto& below, auto& above) OPSMITH_INLINE_LAMBDA {
    below = V::min(x, below);
    above = V::max(x, above);
    poison = V::as_float(V::bit_or(V::as_bits(poison), V::as_bits(V::sub(x, x))));
  };
  simd::for_each_vectors<V, 2>(count, [&]<int... n>(int64_t i, std::integer_sequence<int, n...>,
                                                    auto... rest) OPSMITH_INLINE_LAMBDA {
    widen(V::load(values + i, rest...), least, greatest);
    if constexpr (sizeof...(n) > 1)
      widen(V::load(values + i + V::lanes()), other_least, other_greatest);
  });
  const float nan_or_zero = V::sum(poison);
  low = V::least(V::min(least, other_least)) + nan_or_zero;
  high = V::greatest(V::max(greatest, other_greatest)) + nan_or_zero;
}

template <class V, class Element>
void encode_bytes_of(const Element* values, int64_t count, const DynamicQuantization& quantization,
                     uint8_t flip, std::byte* codes) {
  const auto factor = V::splat(quantization.factor);
  const auto least = V::splat(static_cast<float>(-128 - quantization.zero_point));
  const auto greatest = V::splat(static_cast<float>(127 - quantization.zero_point));
  // Adding 128 flips the top bit of a byte.
  const auto shift = V::splat_bits(quantization.zero_point + flip);
  simd::for_each_vectors<V, 4>(count, [&]<int... n>(int64_t i, std::integer_sequence<int, n...>,
                                                    auto... rest) OPSMITH_INLINE_LAMBDA {
    const auto code = [&](int vector) OPSMITH_INLINE_LAMBDA {
      const auto x = V::load(values + i + vector * V::lanes(), rest...);
      return V::add_bits(V::round(V::clamp(V::mul(x, factor), least, greatest)), shift);
    };
    if constexpr (sizeof...(rest) == 0) {
      simd::store_low_bytes<V>(codes + i, code(n)...);
    } else {
      simd::store_some_low_bytes<V>(codes + i, code(0), rest...);
    }
  });
}

}  // namespace opsmith::OPSMITH_TARGET
