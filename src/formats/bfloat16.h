#pragma once

#include <cstdint>

#include "formats/traits.h"
#include "formats/words.h"

namespace opsmith::formats {

struct BFloat16Format {
  static constexpr FormatTraits traits{.name = "bfloat16",
                                       .kind = FormatKind::floating,
                                       .bits = 16,
                                       .held_as = "bfloat16",
                                       .own_type = "bfloat16",
                                       .packed_as = NumberFormat::bfloat16};

  template <class V>
  OPSMITH_INLINE static void decode(const uint32_t* words, const auto& emit) {
    emit_bfloat16<V>(V::load_bits(words), 0, 1, emit);
  }
};

}  // namespace opsmith::formats
