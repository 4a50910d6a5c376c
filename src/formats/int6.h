#pragma once

#include "formats/int5.h"

namespace opsmith::formats {

struct Int6Format {
  static constexpr FormatTraits traits = planar_traits<6>("int6", NumberFormat::int6);
};

}  // namespace opsmith::formats
