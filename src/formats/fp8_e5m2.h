#pragma once

#include <cstdint>

#include "formats/traits.h"
#include "formats/words.h"

namespace opsmith::formats {

/// The upper byte of a float16.
struct Fp8E5m2Format {
  static constexpr FormatTraits traits{
      .name = "fp8_e5m2",
      .kind = FormatKind::minifloat,
      .bits = 8,
      .held_as = "float8_e5m2",
      .own_type = "float8_e5m2",
      .lowest = -57344,
      .highest = 57344,
      .value = [](int code) { return to_float(Float16{static_cast<uint16_t>(code << 8)}); },
      .fields = {8, 2, 15, 0x7b},
      .has_nan = true,
      .packed_as = NumberFormat::fp8_e5m2,
      .order = CodeOrder::float16_bytes};

  template <class V>
  OPSMITH_INLINE static void decode(const uint32_t* words, const auto& emit) {
    const auto to_float16 = [](auto halves) OPSMITH_INLINE_LAMBDA {
      return V::bit_and(halves, V::splat_bits(0xff00ff00));
    };
    emit_through_float16<V>(V::load_bits(words), to_float16, emit);
  }
};

}  // namespace opsmith::formats
