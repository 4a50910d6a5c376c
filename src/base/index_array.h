#pragma once

#include <cstdint>

#include "base/inline.h"

namespace opsmith {

/// Contiguous int32 or int64 values. Testing the width on each read costs a branch that is always
/// predicted, and spares every loop over ids a second instantiation.
struct IndexArray {
  const void* data = nullptr;
  bool wide = true;

  OPSMITH_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }

  /// Calls `body` with a typed pointer, for loops that should vectorise.
  template <class Body>
  OPSMITH_INLINE auto visit(const Body& body) const {
    return wide ? body(static_cast<const int64_t*>(data)) : body(static_cast<const int32_t*>(data));
  }
};

}  // namespace opsmith
