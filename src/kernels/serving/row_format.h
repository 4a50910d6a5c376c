#pragma once

#include <cstdint>

#include "base/inline.h"
#include "formats/minifloat.h"
#include "opsmith/quantize.h"

namespace opsmith {

/// What the codes of an integer row are relative to.
struct RowHeader {
  Float16 scale;
  Float16 bias;
};

/// The same in FBGEMM's fused 8-bit rows.
struct WideRowHeader {
  float scale;
  float bias;
};

OPSMITH_INLINE constexpr bool has_header(RowFormat format) {
  return format == RowFormat::int8 || format == RowFormat::int4 || format == RowFormat::int2;
}

OPSMITH_INLINE constexpr int bits_per_value(RowFormat format) {
  constexpr int bits[] = {32, 16, 8, 4, 2, 8};
  return bits[static_cast<int>(format)];
}

OPSMITH_INLINE Minifloat fp8_format(const RowType& type) {
  return {8, static_cast<int>(7 - type.fp8_exponent_bits), static_cast<int>(type.fp8_exponent_bias),
          0x7f};
}

}  // namespace opsmith
