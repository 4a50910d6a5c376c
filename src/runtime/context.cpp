#include "opsmith/context.h"

#include <algorithm>

#include "base/check.h"

namespace opsmith {

Context::Context(Isa isa) : isa_(isa) {
  Check("Context").that(std::ranges::count(available_isas(), isa) > 0,
                        "{} is not supported on this machine", name_of(isa));
}

}  // namespace opsmith
