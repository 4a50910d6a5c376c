#pragma once

// The loops of the operators that work element by element.

#include <cstdint>
#include <utility>

#include "base/unaligned.h"
#include "kernels/elementwise/functions.h"
#include "simd/bytes.h"
#include "simd/loops.h"

namespace opsmith::OPSMITH_TARGET {

/// Apart from the loops, which would each hold a copy of every conversion.
template <class V>
[[gnu::noinline]] float repeated_value(const Strip& strip, int64_t row) {
  float value = 0;
  with_codec<V>(strip.format,
                [&](auto codec) { V::store(&value, codec.load(strip.row(row), 0, 1), 1); });
  return value;
}

/// out = function(each input). A repeated input may have any format, if there are several.
template <class V, class In, class Out, int... n>
void map(const MapRows given, const auto function) {
  const MapRows m = given;
  const In codecs[] = {In(m.in[n].format)...};
  const Out out(m.out.format);
  constexpr bool several = sizeof...(n) > 1;
  for (int64_t r = 0; r < m.rows; ++r) {
    const float values[] = {several && m.in[n].repeated ? repeated_value<V>(given.in[n], r)
                                                        : 0 ...};
    simd::for_each_vector<V>(m.count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      // Narrower vectors would ask for each line too often.
      if (V::lanes() >= 8) {
        ((several && m.in[n].repeated ? void() : codecs[n].prefetch(m.in[n].row(r), i)), ...);
        out.prefetch(m.out.row(r), i);
      }
      const auto input = [&](auto which) OPSMITH_INLINE_LAMBDA {
        return several && m.in[which].repeated ? V::splat(values[which])
                                               : codecs[which].load(m.in[which].row(r), i, rest...);
      };
      out.store(m.out.row(r), i, function(input(simd::Constant<n>{})...), rest...);
    });
  }
}

template <class V>
void unary(Unary function, const MapRows& m) {
  with_float_type(m.out.format.dtype, [&]<class T>(T) {
    using Codec = FloatCodec<V, T>;
    with_function<V>(function, m.min, m.max, m.alpha,
                     [&](auto functor) { map<V, Codec, Codec, 0>(m, functor); });
  });
}

template <class V, int... n>
OPSMITH_INLINE void map_and_clamp(const MapRows& m, const auto function) {
  with_codec<V>(m.out.format, [&]<class Codec>(Codec) {
    map<V, Codec, Codec, n...>(
        m, [function, min = m.min, max = m.max](auto... x) OPSMITH_INLINE_LAMBDA {
          return V::clamp(function(x...), V::splat(min), V::splat(max));
        });
  });
}

template <class V>
void binary(Binary function, const MapRows& m) {
  with_function<V>(function, [&](auto functor) { map_and_clamp<V, 0, 1>(m, functor); });
}

// Never fused, so that codes are the same on every level.
template <class V>
void multiply_add(const MapRows& m) {
  map_and_clamp<V, 0, 1, 2>(m, [](auto x, auto scale, auto bias) OPSMITH_INLINE_LAMBDA {
    return V::add(V::mul(x, scale), bias);
  });
}

template <class V>
void convert(const MapRows& m) {
  with_codec<V>(m.in[0].format, [&]<class In>(In) {
    with_codec<V>(m.out.format, [&]<class Out>(Out) {
      map<V, In, Out, 0>(m, [](auto x) OPSMITH_INLINE_LAMBDA { return x; });
    });
  });
}

// A plain loop, which the compiler turns into shuffles. Narrow floats pass through blocks.
template <class V>
void complex_multiply(const MapRows& m) {
  constexpr int64_t block = 512;
  alignas(64) float blocks[3][block];
  const bool narrow = m.out.format.dtype != DType::float32;
  const auto in_block = [&](int which) {
    return Strip{reinterpret_cast<std::byte*>(blocks[which]), 0, {}};
  };
  for (int64_t r = 0; r < m.rows; ++r) {
    for (int64_t first = 0; first < 2 * m.count; first += block) {
      const int64_t count = 2 * m.count - first < block ? 2 * m.count - first : block;
      const auto part = [&](const Strip& strip) {
        return Strip{strip.row(r) + (strip.repeated ? 0 : first * (narrow ? 2 : 4)), 0,
                     strip.format};
      };
      const auto floats = [&](int which) {
        const Strip& in = m.in[which];
        if (!narrow && !in.repeated) return reinterpret_cast<const float*>(part(in).data);
        convert<V>({in_block(which), {part(in)}, 1, in.repeated ? 2 : count, 0, 0, 0});
        for (int64_t i = 2; in.repeated && i < count; ++i) blocks[which][i] = blocks[which][i & 1];
        return static_cast<const float*>(blocks[which]);
      };
      const float* a = floats(0);
      const float* b = floats(1);
      float* out = narrow ? blocks[2] : reinterpret_cast<float*>(part(m.out).data);
      for (int64_t i = 0; i < count; i += 2) {
        const float real = a[i] * b[i] - a[i + 1] * b[i + 1];
        const float imaginary = a[i] * b[i + 1] + a[i + 1] * b[i];
        out[i] = real;
        out[i + 1] = imaginary;
      }
      if (narrow) convert<V>({part(m.out), {in_block(2)}, 1, count, 0, 0, 0});
    }
  }
}

template <class V>
void clamp_codes(uint8_t low, uint8_t high, const MapRows& given) {
  const MapRows m = given;
  const uint8_t flip = m.out.format.flip();
  for (int64_t r = 0; r < m.rows; ++r) {
    simd::Bytes<V>::cover(m.count, [&]<class T>(int64_t i, const T*) OPSMITH_INLINE_LAMBDA {
      T x;
      __builtin_memcpy(&x, m.in[0].row(r) + i, sizeof(T));
      x ^= flip;
      x = x < low ? low : x;
      x = x > high ? high : x;
      x ^= flip;
      __builtin_memcpy(m.out.row(r) + i, &x, sizeof(T));
    });
  }
}

/// By sixteenths of the table. An index that belongs to another gets its top bit set, and finds
/// zero.
template <class V>
OPSMITH_INLINE auto look_up_vector(const uint8_t* table, typename V::Bits bytes) {
  static constexpr uint8_t ones[16] = {255, 255, 255, 255, 255, 255, 255, 255,
                                       255, 255, 255, 255, 255, 255, 255, 255};
  const auto seven_bits = V::bit_and(bytes, V::splat_bits(0x7f7f7f7f));
  auto low = V::splat_bits(0);
  auto high = V::splat_bits(0);
  simd::unrolled<8>([&](auto part) OPSMITH_INLINE_LAMBDA {
    const auto index = V::add_bits(V::bit_xor(seven_bits, V::splat_bits(part * 0x10101010U)),
                                   V::splat_bits(0x70707070));
    low = V::bit_or(low, V::look_up_bytes(table + int64_t{16} * part, index));
    high = V::bit_or(high, V::look_up_bytes(table + int64_t{16} * part + 128, index));
  });
  return V::bit_xor(high, V::bit_and(V::bit_xor(low, high), V::look_up_bytes(ones, bytes)));
}

template <class V>
void look_up(const uint8_t* __restrict table, const MapRows& given) {
  const MapRows m = given;
  for (int64_t r = 0; r < m.rows; ++r) {
    const auto* from = reinterpret_cast<const uint8_t*>(m.in[0].row(r));
    auto* to = reinterpret_cast<uint8_t*>(m.out.row(r));
    int64_t i = 0;
    // Narrower vectors are slower than a byte at a time.
    for (; V::lanes() >= 8 && i + 4 * V::lanes() <= m.count; i += 4 * V::lanes()) {
      const auto found =
          look_up_vector<V>(table, V::load_bits(reinterpret_cast<const uint32_t*>(from + i)));
      V::store(reinterpret_cast<float*>(to + i), V::as_float(found));
    }
    for (; i < m.count; ++i) to[i] = table[from[i]];
  }
}

}  // namespace opsmith::OPSMITH_TARGET
