#pragma once

// A decoder reads the rows of one format as floats. `open(header, data, use)` calls `use(load)`,
// where `load(column, count...)` gives a vector; `bytes(columns)` is the size of so much data.

#include <cstddef>
#include <cstdint>

#include "base/unaligned.h"
#include "formats/minifloat.h"
#include "kernels/serving/row_format.h"

namespace opsmith::OPSMITH_TARGET {

template <class V, class Element>
struct FloatDecoder {
  static constexpr int64_t header_bytes = 0;
  OPSMITH_INLINE static int64_t bytes(int64_t columns) { return columns * sizeof(Element); }

  OPSMITH_INLINE static void open(const std::byte* /*header*/, const std::byte* data,
                                  const auto& use) {
    use([&](int64_t column, auto... count) OPSMITH_INLINE_LAMBDA {
      return V::load(reinterpret_cast<const Element*>(data) + column, count...);
    });
  }
};

template <class V, int bits, class Header = RowHeader>
struct IntegerDecoder {
  static constexpr int64_t header_bytes = sizeof(Header);
  OPSMITH_INLINE static int64_t bytes(int64_t columns) { return (columns * bits) >> 3; }

  // Summing codes and biases apart would save an operation, but the two sums nearly cancel, and a
  // long bag would lose digits. With a float16 scale the product is exact, so fused or not it gives
  // the same bits.
  OPSMITH_INLINE static void open(const std::byte* header, const std::byte* data, const auto& use) {
    const auto scale =
        V::splat(read_unaligned<decltype(Header::scale)>(header + offsetof(Header, scale)));
    const auto bias =
        V::splat(read_unaligned<decltype(Header::scale)>(header + offsetof(Header, bias)));
    use([&](int64_t column, auto... count) OPSMITH_INLINE_LAMBDA {
      const auto* codes = reinterpret_cast<const uint8_t*>(data);
      return V::fma(V::convert(V::template load_codes<bits>(codes, column, count...)), scale, bias);
    });
  }
};

template <class V>
struct Fp8Decoder {
  static constexpr int64_t header_bytes = 0;
  OPSMITH_INLINE static int64_t bytes(int64_t columns) { return columns; }

  OPSMITH_INLINE void open(const std::byte* /*header*/, const std::byte* data,
                           const auto& use) const {
    use([&](int64_t column, auto... count) OPSMITH_INLINE_LAMBDA {
      const auto* codes = reinterpret_cast<const uint8_t*>(data);
      return decode_minifloat<V>(format, V::template load_codes<8>(codes, column, count...));
    });
  }

  Minifloat format;
};

/// Calls `body` with the decoder of an integer or fp8 type.
template <class V>
OPSMITH_INLINE void with_code_decoder(const RowType& type, const auto& body) {
  if (type.format == RowFormat::int8) return body(IntegerDecoder<V, 8>{});
  if (type.format == RowFormat::int4) return body(IntegerDecoder<V, 4>{});
  if (type.format == RowFormat::int2) return body(IntegerDecoder<V, 2>{});
  body(Fp8Decoder<V>{fp8_format(type)});
}

}  // namespace opsmith::OPSMITH_TARGET
