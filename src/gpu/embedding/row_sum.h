#pragma once

// Summing one thread's columns of many rows, in any encoding.
//
// A decoder reads a quad, which is four neighbouring columns. It has a type `Raw`,
// `fetch(row, first column, width)`, which only loads, and `values(raw)`. If it is `whole`, rows
// divide into aligned quads.

#include "gpu/dialect.h"

#include "formats/minifloat.h"
#include "gpu/embedding/arguments.h"
#include "gpu/packets.h"
#include "simd/portable.h"

namespace opsmith::gpu {

using Quad = Packet<float, quad_columns>;

/// In 32 bits, which takes one register where an offset of a pointer's width would take two.
template <class T>
OPSMITH_DEVICE uint32_t bytes_before(int column) {
  return column * uint32_t{sizeof(T)};
}

/// Loads narrow elements as `Words`. Held one to a register, they would take more registers, and
/// the thread would wait for each load to unpack it before it started the next.
template <class Words, class T, bool whole>
OPSMITH_DEVICE Words load_words(const std::byte* from, int valid) {
  if constexpr (whole) {
    return *reinterpret_cast<const Words*>(from);
  } else {
    return __builtin_bit_cast(Words, load_packet<T, sizeof(Words) / sizeof(T), false>(from, valid));
  }
}

template <class T, bool whole>
struct FloatDecoder {
  using Raw = Packet<uint32_t, sizeof(T)>;

  OPSMITH_DEVICE static Raw fetch(const std::byte* row, int first, int width) {
    return load_words<Raw, T, whole>(row + bytes_before<T>(first), width - first);
  }
  OPSMITH_DEVICE static Quad values(const Raw& raw) {
    return widen(__builtin_bit_cast(Packet<T, quad_columns>, raw));
  }
};

template <int bits, bool whole>
struct IntegerDecoder {
  using Codes =
      std::conditional_t<bits == 8, uint32_t, std::conditional_t<bits == 4, uint16_t, uint8_t>>;
  struct Raw {
    uint32_t scale_and_bias;
    uint32_t codes;
  };

  OPSMITH_DEVICE static Raw fetch(const std::byte* row, int first, int width) {
    const std::byte* codes = row + sizeof(uint32_t) + static_cast<uint32_t>(first * bits) / 8;
    return {load_words<uint32_t, Float16, whole>(row, 2),
            load_words<Codes, uint8_t, whole>(codes, ((width - first) * bits + 7) >> 3)};
  }
  OPSMITH_DEVICE static Quad values(const Raw& raw) {
    const auto header = widen(__builtin_bit_cast(Packet<Float16, 2>, raw.scale_and_bias));
    Quad values;
#pragma unroll
    for (int i = 0; i < quad_columns; ++i)
      values[i] = fmaf(code_at(raw.codes >> (i * bits & 16), i * bits & 15), header[0], header[1]);
    return values;
  }

 private:
  /// The conversion instruction is slow. This puts the code in the fraction of a power of two whose
  /// bit `shift` is worth one, and subtracts that power.
  OPSMITH_DEVICE static float code_at(uint32_t codes, int shift) {
    const uint32_t power = static_cast<uint32_t>(127 + 23 - shift) << 23;
    return float_from_bits(power | (codes & ((1U << bits) - 1) << shift)) - float_from_bits(power);
  }
};

template <bool whole>
struct Fp8Decoder {
  using Raw = uint32_t;

  OPSMITH_DEVICE explicit Fp8Decoder(const Fp8Range& range)
      : format{8, range.mantissa_bits,
               range.stored_bias != nullptr ? *range.stored_bias : range.bias, 0x7f} {}

  OPSMITH_DEVICE static Raw fetch(const std::byte* row, int first, int width) {
    return load_words<Raw, uint8_t, whole>(row + static_cast<uint32_t>(first), width - first);
  }
  OPSMITH_DEVICE Quad values(Raw raw) const {
    using V = simd::Portable<1>;
    Quad values;
#pragma unroll
    for (int i = 0; i < quad_columns; ++i)
      values[i] = decode_minifloat<V>(format, V::splat_bits(raw >> 8 * i & 255)).lane[0];
    return values;
  }

  Minifloat format;
};

template <Encoding encoding, bool whole>
OPSMITH_DEVICE auto decoder_of([[maybe_unused]] const LookupTable& table) {
  if constexpr (encoding == Encoding::float32) return FloatDecoder<float, whole>{};
  if constexpr (encoding == Encoding::float16) return FloatDecoder<Float16, whole>{};
  if constexpr (encoding == Encoding::bfloat16) return FloatDecoder<BFloat16, whole>{};
  if constexpr (encoding == Encoding::int8) return IntegerDecoder<8, whole>{};
  if constexpr (encoding == Encoding::int4) return IntegerDecoder<4, whole>{};
  if constexpr (encoding == Encoding::int2) return IntegerDecoder<2, whole>{};
  if constexpr (encoding == Encoding::fp8) return Fp8Decoder<whole>(table.fp8);
}

/// The `quads` quads of a row that one thread sums. They are `gap` columns apart, so that each
/// load and each store of neighbouring threads is of neighbouring addresses.
template <class Decoder, int quads = 1>
struct RowPart {
  using Sums = Packet<Quad, quads>;
  struct Raw {
    typename Decoder::Raw quad[quads];
  };

  OPSMITH_DEVICE int column_of(int quad) const { return first + quad * gap; }

  /// For a quad past the row's end it reads the row's first, which is cheaper than a branch.
  OPSMITH_DEVICE Raw fetch(const std::byte* row) const {
    row = in_global_memory(row);
    Raw raw;
#pragma unroll
    for (int q = 0; q < quads; ++q)
      raw.quad[q] = decoder.fetch(row, column_of(q) < width ? column_of(q) : 0, width);
    return raw;
  }

  OPSMITH_DEVICE void add(const Raw& raw, float scale, Sums& sums) const {
#pragma unroll
    for (int q = 0; q < quads; ++q) {
      const Quad values = decoder.values(raw.quad[q]);
#pragma unroll
      for (int c = 0; c < quad_columns; ++c) sums[q][c] = fmaf(values[c], scale, sums[q][c]);
    }
  }

  Decoder decoder;
  int first;
  int width;
  int gap = 0;
};

/// `scale` times the row at `row`. Null adds nothing.
struct alignas(16) Term {
  const std::byte* row;
  float scale;
};

/// Adds terms [begin, end) to `sums` in order, and calls `before(i)` before it adds term i. Term i
/// is `term_of(key_of(i), i)`. Memory is kept busy by the loads that are under way at once, so it
/// reads a few terms at a time, and each stage starts all its loads before the next uses any.
template <class Part, class Position, class KeyOf, class TermOf, class Before>
OPSMITH_DEVICE void add_rows(const Part& part, Position begin, Position end, const KeyOf& key_of,
                             const TermOf& term_of, typename Part::Sums& sums,
                             const Before& before) {
#pragma unroll 1
  for (Position left = end - begin; left > 0; left -= rows_ahead) {
    const Position next = end - left;
    int64_t keys[rows_ahead] = {};
    Term terms[rows_ahead] = {};
    typename Part::Raw raws[rows_ahead];
#pragma unroll
    for (int t = 0; t < rows_ahead; ++t) {
      if (t < left) keys[t] = key_of(next + t);
    }
#pragma unroll
    for (int t = 0; t < rows_ahead; ++t) {
      if (t < left) terms[t] = term_of(keys[t], next + t);
    }
#pragma unroll
    for (int t = 0; t < rows_ahead; ++t)
      raws[t] = terms[t].row != nullptr ? part.fetch(terms[t].row) : typename Part::Raw{};
#pragma unroll
    for (int t = 0; t < rows_ahead; ++t) {
      if (t < left) before(next + t);
      if (terms[t].row != nullptr) part.add(raws[t], terms[t].scale, sums);
    }
  }
}

/// A NaN stays.
OPSMITH_DEVICE float clipped(float value, float limit) {
  return value < -limit ? -limit : value > limit ? limit : value;
}

}  // namespace opsmith::gpu
