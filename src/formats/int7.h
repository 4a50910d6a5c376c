#pragma once

#include <cstdint>

#include "formats/int8.h"
#include "formats/traits.h"

namespace opsmith::formats {

/// int8 whose codes stay within 63. Two of their products with bytes then fit in int16, which makes
/// a product a third faster on x86 without VNNI. Packing checks the codes themselves, so int8
/// weights whose pairs are as small gain as much, and any others are still multiplied exactly.
struct Int7Format {
  static constexpr FormatTraits traits = [] {
    FormatTraits narrowed = Int8Format::traits;
    narrowed.name = "int7";
    narrowed.lowest = -63;
    narrowed.highest = 63;
    return narrowed;
  }();
};

}  // namespace opsmith::formats
