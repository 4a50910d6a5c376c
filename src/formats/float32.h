#pragma once

#include <cstdint>

#include "formats/traits.h"

namespace opsmith::formats {

struct Float32Format {
  static constexpr FormatTraits traits{.name = "float32",
                                       .kind = FormatKind::floating,
                                       .bits = 32,
                                       .held_as = "float32",
                                       .own_type = "float32",
                                       .packed_as = NumberFormat::float32};

  template <class V>
  OPSMITH_INLINE static void decode(const uint32_t* words, const auto& emit) {
    emit(0, V::as_float(V::load_bits(words)));
  }
};

}  // namespace opsmith::formats
