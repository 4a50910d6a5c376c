#pragma once

// Summing one thread's columns of many rows, in any encoding.
//
// A decoder has `columns`, a type `Raw`, `fetch(row, first column, width)`, which only loads, and
// `value(raw, i)`. If it is `whole`, rows divide into aligned packets.

#include "gpu/dialect.h"

#include "gpu/embedding/arguments.h"
#include "gpu/packets.h"
#include "simd/portable.h"

namespace opsmith::gpu {

template <class T, int count, bool whole>
struct FloatDecoder {
  static constexpr int columns = count;
  using Raw = Packet<T, count>;

  OPSMITH_DEVICE static Raw fetch(const std::byte* row, int64_t first, int64_t width) {
    return load_packet<T, count, whole>(row + first * sizeof(T), width - first);
  }
  OPSMITH_DEVICE static float value(const Raw& raw, int i) { return widen(raw[i]); }
};

template <int bits, int count, bool whole>
struct IntegerDecoder {
  static constexpr int columns = count;
  static constexpr int bytes = count * bits / 8;
  struct Raw {
    Packet<Float16, 2> scale_and_bias;
    Packet<uint8_t, bytes> codes;
  };

  OPSMITH_DEVICE static Raw fetch(const std::byte* row, int64_t first, int64_t width) {
    const std::byte* codes = row + sizeof(Raw::scale_and_bias) + (first * bits >> 3);
    return {load_packet<Float16, 2, whole>(row, 2),
            load_packet<uint8_t, bytes, whole>(codes, ((width - first) * bits + 7) >> 3)};
  }
  OPSMITH_DEVICE static float value(const Raw& raw, int i) {
    const uint32_t code = raw.codes[i * bits / 8] >> (i * bits % 8) & ((1U << bits) - 1);
    return fmaf(static_cast<float>(code), widen(raw.scale_and_bias[0]),
                widen(raw.scale_and_bias[1]));
  }
};

template <int count, bool whole>
struct Fp8Decoder {
  static constexpr int columns = count;
  using Raw = Packet<uint8_t, count>;

  OPSMITH_DEVICE static Raw fetch(const std::byte* row, int64_t first, int64_t width) {
    return load_packet<uint8_t, count, whole>(row + first, width - first);
  }
  OPSMITH_DEVICE float value(const Raw& raw, int i) const {
    using V = simd::Portable<1>;
    return decode_minifloat<V>(format, V::splat_bits(raw[i])).lane[0];
  }

  Minifloat format;
};

template <Encoding encoding, bool whole>
OPSMITH_DEVICE auto decoder_of([[maybe_unused]] const LookupTable& table) {
  constexpr int columns = columns_per_thread(encoding);
  if constexpr (encoding == Encoding::float32) return FloatDecoder<float, columns, whole>{};
  if constexpr (encoding == Encoding::float16) return FloatDecoder<Float16, columns, whole>{};
  if constexpr (encoding == Encoding::bfloat16) return FloatDecoder<BFloat16, columns, whole>{};
  if constexpr (encoding == Encoding::int8) return IntegerDecoder<8, columns, whole>{};
  if constexpr (encoding == Encoding::int4) return IntegerDecoder<4, columns, whole>{};
  if constexpr (encoding == Encoding::int2) return IntegerDecoder<2, columns, whole>{};
  if constexpr (encoding == Encoding::fp8) return Fp8Decoder<columns, whole>{table.fp8};
}

/// `scale` times the row at `row`. Null adds nothing.
struct Term {
  const std::byte* row;
  float scale;
};

/// Sums one thread's columns of terms [begin, end), in order and in any number of parts. Term i is
/// `term_of(key_of(i), i)`. Memory is kept busy by the loads that are under way at once, so it
/// reads a few terms ahead, even if they belong to a later part.
template <class Decoder, class KeyOf, class TermOf>
class RowSummer {
 public:
  using Sums = Packet<float, Decoder::columns>;

  OPSMITH_DEVICE RowSummer(const Decoder& decoder, int64_t begin, int64_t end, int64_t first_column,
                           int64_t width, const KeyOf& key_of, const TermOf& term_of)
      : decoder_(decoder),
        key_of_(key_of),
        term_of_(term_of),
        first_column_(first_column),
        width_(width),
        next_(begin),
        end_(end) {}

  /// Adds the terms that are left before `stop`.
  OPSMITH_DEVICE void add_until(int64_t stop, Sums& sums) {
    while (next_ < stop) {
      if (used_ == rows_ahead) read_ahead();
      const int until =
          stop - next_ < rows_ahead - used_ ? used_ + static_cast<int>(stop - next_) : rows_ahead;
#pragma unroll
      for (int t = 0; t < rows_ahead; ++t) {
        if (t < used_ || t >= until || terms_[t].row == nullptr) continue;
#pragma unroll
        for (int c = 0; c < Decoder::columns; ++c) {
          sums[c] = fmaf(decoder_.value(raws_[t], c), terms_[t].scale, sums[c]);
        }
      }
      next_ += until - used_;
      used_ = until;
    }
  }

 private:
  // Each stage starts all its loads before the next uses any.
  OPSMITH_DEVICE void read_ahead() {
    int64_t keys[rows_ahead] = {};
#pragma unroll
    for (int t = 0; t < rows_ahead; ++t) {
      if (next_ + t < end_) keys[t] = key_of_(next_ + t);
    }
#pragma unroll
    for (int t = 0; t < rows_ahead; ++t)
      terms_[t] = next_ + t < end_ ? term_of_(keys[t], next_ + t) : Term{};
#pragma unroll
    for (int t = 0; t < rows_ahead; ++t) {
      if (terms_[t].row != nullptr) raws_[t] = decoder_.fetch(terms_[t].row, first_column_, width_);
    }
    used_ = 0;
  }

  Decoder decoder_;
  KeyOf key_of_;
  TermOf term_of_;
  int64_t first_column_;
  int64_t width_;
  int64_t next_;
  int64_t end_;
  int used_ = rows_ahead;
  Term terms_[rows_ahead] = {};
  typename Decoder::Raw raws_[rows_ahead] = {};
};

/// Adds them in one part.
template <class Decoder, class KeyOf, class TermOf>
OPSMITH_DEVICE void add_rows(const Decoder& decoder, int64_t begin, int64_t end,
                             int64_t first_column, int64_t width, const KeyOf& key_of,
                             const TermOf& term_of, Packet<float, Decoder::columns>& sums) {
  RowSummer<Decoder, KeyOf, TermOf>(decoder, begin, end, first_column, width, key_of, term_of)
      .add_until(end, sums);
}

/// A NaN stays.
OPSMITH_DEVICE float clipped(float value, float limit) {
  return value < -limit ? -limit : value > limit ? limit : value;
}

}  // namespace opsmith::gpu
