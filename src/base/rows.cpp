#include "base/rows.h"

namespace opsmith {

Rows rows_of(const ConstView& view) {
  if (view.rank() == 0) return {};
  return {const_cast<std::byte*>(view.as<std::byte>()), view.size(0),
          view.rank() > 1 ? view.size(1) : 1, view.byte_stride(0), view.dtype()};
}

}  // namespace opsmith
