#pragma once

#include <cstdint>

#include "formats/traits.h"
#include "formats/words.h"

namespace opsmith::formats {

struct Int8Format {
  static constexpr FormatTraits traits{
      .name = "int8",
      .kind = FormatKind::integer,
      .bits = 8,
      .held_as = "int8",
      .lowest = -128,
      .highest = 127,
      .value = [](int code) { return static_cast<float>(static_cast<int8_t>(code)); },
      .packed_as = NumberFormat::int8,
      .largest_integer = 128};

  template <class V>
  OPSMITH_INLINE static void decode(const uint32_t* words, const auto& emit) {
    emit_integers<V, 8>(V::load_bits(words), emit);
  }
};

}  // namespace opsmith::formats
