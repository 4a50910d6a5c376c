#pragma once

#include <cstdint>

#include "formats/traits.h"

namespace opsmith::formats {

/// Two's complement. It is packed as uint4 codes that are 8 higher, which a mask alone extracts.
struct Int4Format {
  static constexpr FormatTraits traits{
      .name = "int4",
      .kind = FormatKind::integer,
      .bits = 4,
      .lowest = -8,
      .highest = 7,
      .scale_may_be_negative = true,
      .value = [](int code) { return static_cast<float>((code ^ 8) - 8); },
      .packed_as = NumberFormat::uint4,
      .packed_byte = [](uint8_t byte) { return static_cast<uint8_t>(byte ^ 0x88); },
      .order = CodeOrder::split_nibbles,
      .largest_integer = 8,
      .unsigned_centre = 8};
};

}  // namespace opsmith::formats
