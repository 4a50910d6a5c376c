#pragma once

#include "formats/traits.h"

namespace opsmith::formats {

/// The traits of two's complement codes that are too wide for a nibble and too narrow for a byte.
template <int bits>
constexpr FormatTraits planar_traits(std::string_view name, NumberFormat format) {
  constexpr int half = 1 << (bits - 1);
  return {.name = name,
          .kind = FormatKind::integer,
          .bits = bits,
          .lowest = -half,
          .highest = half - 1,
          .scale_may_be_negative = true,
          .value = [](int code) { return static_cast<float>((code ^ half) - half); },
          .packed_as = format,
          .order = CodeOrder::split_planes,
          .largest_integer = half,
          .unsigned_centre = half};
}

struct Int5Format {
  static constexpr FormatTraits traits = planar_traits<5>("int5", NumberFormat::int5);
};

}  // namespace opsmith::formats
