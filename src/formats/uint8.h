#pragma once

#include <cstdint>

#include "formats/traits.h"

namespace opsmith::formats {

/// It is packed as int8 codes that are 128 lower, because byte products take signed weights.
struct Uint8Format {
  static constexpr FormatTraits traits{
      .name = "uint8",
      .kind = FormatKind::integer,
      .bits = 8,
      .lowest = 0,
      .highest = 255,
      .value = [](int code) { return static_cast<float>(code); },
      .packed_as = NumberFormat::int8,
      .packed_byte = [](uint8_t byte) { return static_cast<uint8_t>(byte ^ 0x80); },
      .largest_integer = 128};
};

}  // namespace opsmith::formats
