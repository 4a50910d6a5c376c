#pragma once

#include <cstdint>

#include "formats/traits.h"
#include "formats/words.h"

namespace opsmith::formats {

/// Its magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, so twice each value is a small integer.
struct Fp4E2m1Format {
  static constexpr Minifloat fields{4, 1, 1, 7};
  static constexpr FormatTraits traits{.name = "fp4_e2m1",
                                       .kind = FormatKind::minifloat,
                                       .bits = 4,
                                       .own_type = "float4_e2m1fn_x2",
                                       .mx_name = "mxfp4",
                                       .lowest = -6,
                                       .highest = 6,
                                       .value = [](int code) { return fields.value(code); },
                                       .fields = fields,
                                       .packed_as = NumberFormat::fp4_e2m1,
                                       .order = CodeOrder::split_nibbles,
                                       .unit = 0.5F,
                                       .largest_integer = 12,
                                       .unsigned_centre = 12};

  template <class V>
  OPSMITH_INLINE static void decode(const uint32_t* words, const auto& emit) {
    const auto word = V::load_bits(words);
    simd::unrolled<2>([&](auto which) OPSMITH_INLINE_LAMBDA {
      emit_integers<V, 8>(signed_bytes<V>(nibbles_of<V>(word, which)),
                          [&](int i, auto values)
                              OPSMITH_INLINE_LAMBDA { emit(4 * which + i, values); });
    });
  }

  /// These two turn codes, one to a byte, into their integers: as int8, or plus `unsigned_centre`.
  template <class V>
  OPSMITH_INLINE static auto signed_bytes(typename V::Bits codes) {
    static constexpr uint8_t doubled[16] = {0, 1,   2,   3,   4,   6,   8,   12,
                                            0, 255, 254, 253, 252, 250, 248, 244};
    return V::look_up_bytes(doubled, codes);
  }
  template <class V>
  OPSMITH_INLINE static auto unsigned_bytes(typename V::Bits codes) {
    static constexpr uint8_t raised[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                           12, 11, 10, 9,  8,  6,  4,  0};
    return V::look_up_bytes(raised, codes);
  }
};

}  // namespace opsmith::formats
