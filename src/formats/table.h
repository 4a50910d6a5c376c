#pragma once

// The one list of number formats. Python reads it too, through `_number_formats`.

#include <array>
#include <span>
#include <utility>

#include "formats/bfloat16.h"
#include "formats/float16.h"
#include "formats/float32.h"
#include "formats/fp4_e2m1.h"
#include "formats/fp8_e4m3.h"
#include "formats/fp8_e5m2.h"
#include "formats/hifloat8.h"
#include "formats/int4.h"
#include "formats/int5.h"
#include "formats/int6.h"
#include "formats/int7.h"
#include "formats/int8.h"
#include "formats/uint4.h"
#include "formats/uint8.h"

namespace opsmith {
namespace formats {

template <class... Formats>
struct List {};

/// In the order of `NumberFormat`.
using All = List<Float32Format, Float16Format, BFloat16Format, Int8Format, Uint8Format, Int4Format,
                 Uint4Format, Fp8E4m3Format, Fp8E5m2Format, HiFloat8Format, Fp4E2m1Format,
                 Int7Format, Int5Format, Int6Format>;

/// Calls `body(Format{})` for `packed_as`, which is a format that has a decoder of its own.
OPSMITH_INLINE void with_decoder(NumberFormat packed_as, const auto& body) {
  [&]<class... Formats, int... number>(List<Formats...>, std::integer_sequence<int, number...>)
      OPSMITH_INLINE_LAMBDA {
        const auto offer = [&]<class Format, int position>() OPSMITH_INLINE_LAMBDA {
          if constexpr (static_cast<int>(Format::traits.packed_as) == position) {
            if (packed_as == Format::traits.packed_as) body(Format{});
          }
        };
        (offer.template operator()<Formats, number>(), ...);
      }(All{}, []<class... Formats>(List<Formats...>) OPSMITH_INLINE_LAMBDA {
        return std::make_integer_sequence<int, sizeof...(Formats)>{};
      }(All{}));
}

}  // namespace formats

std::span<const FormatTraits> all_formats();
const FormatTraits& traits_of(NumberFormat format);

/// The format of a float type.
NumberFormat format_of(DType dtype);

/// The value of each code of a format of at most 8 bits.
const std::array<float, 256>& code_values(NumberFormat format);

}  // namespace opsmith
