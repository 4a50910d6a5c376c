#pragma once

#include <cstdint>
#include <limits>

#include "formats/traits.h"
#include "formats/words.h"

namespace opsmith::formats {

/// e4m3fn: it has NaN, but no infinity.
struct Fp8E4m3Format {
  static constexpr Minifloat fields{8, 3, 7, 0x7e};
  static constexpr FormatTraits traits{
      .name = "fp8_e4m3",
      .kind = FormatKind::minifloat,
      .bits = 8,
      .held_as = "float8_e4m3fn",
      .own_type = "float8_e4m3fn",
      .mx_name = "mxfp8",
      .lowest = -448,
      .highest = 448,
      .value =
          [](int code) {
            return code % 128 == 127 ? std::numeric_limits<float>::quiet_NaN() : fields.value(code);
          },
      .fields = fields,
      .has_nan = true,
      .packed_as = NumberFormat::fp8_e4m3,
      .order = CodeOrder::float16_bytes,
      .misread_codes = {0x7f, 0xff, 0xff},
      .unit = 256};

  /// One place below the upper byte of a float16, a code is 256 times too small.
  template <class V>
  OPSMITH_INLINE static void decode(const uint32_t* words, const auto& emit) {
    const auto to_float16 = [](auto halves) OPSMITH_INLINE_LAMBDA {
      return V::bit_and(V::shift_halves_right_signed(halves, 1), V::splat_bits(0xbf80bf80));
    };
    emit_through_float16<V>(V::load_bits(words), to_float16, emit);
  }
};

}  // namespace opsmith::formats
