#pragma once

#include <cstdint>

#include "formats/traits.h"

namespace opsmith::formats {

struct Float16Format {
  static constexpr FormatTraits traits{.name = "float16",
                                       .kind = FormatKind::floating,
                                       .bits = 16,
                                       .held_as = "float16",
                                       .own_type = "float16",
                                       .packed_as = NumberFormat::float16,
                                       .order = CodeOrder::float16_halves};

  template <class V>
  OPSMITH_INLINE static void decode(const uint32_t* words, const auto& emit) {
    emit(0, V::load(reinterpret_cast<const Float16*>(words)));
    emit(1, V::load(reinterpret_cast<const Float16*>(words) + V::lanes()));
  }
};

}  // namespace opsmith::formats
