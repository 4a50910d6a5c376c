#pragma once

#include <cstdint>

#include "formats/traits.h"
#include "formats/words.h"

namespace opsmith::formats {

/// Its decoders give each code less 8, so that they serve int4 too.
struct Uint4Format {
  static constexpr FormatTraits traits{.name = "uint4",
                                       .kind = FormatKind::integer,
                                       .bits = 4,
                                       .lowest = 0,
                                       .highest = 15,
                                       .value = [](int code) { return static_cast<float>(code); },
                                       .packed_as = NumberFormat::uint4,
                                       .order = CodeOrder::split_nibbles,
                                       .largest_integer = 8,
                                       .unsigned_centre = 8};

  template <class V>
  OPSMITH_INLINE static void decode(const uint32_t* words, const auto& emit) {
    emit_integers<V, 4>(V::bit_xor(V::load_bits(words), every_byte<V>(0x88)),
                        [&](int i, auto values)
                            OPSMITH_INLINE_LAMBDA { emit(i / 2 + i % 2 * 4, values); });
  }

  /// These two turn codes, one to a byte, into their integers: as int8, or plus `unsigned_centre`.
  template <class V>
  OPSMITH_INLINE static auto signed_bytes(typename V::Bits codes) {
    // Adding 120 carries into no other byte, and flipping the top bit then takes 128 off.
    return V::bit_xor(V::add_bits(codes, every_byte<V>(120)), every_byte<V>(0x80));
  }
  template <class V>
  OPSMITH_INLINE static auto unsigned_bytes(typename V::Bits codes) {
    return codes;
  }
};

}  // namespace opsmith::formats
