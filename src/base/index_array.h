#pragma once

#include <cstdint>

#include "base/inline.h"
#include "opsmith/dtype.h"

namespace opsmith {

/// Contiguous int32 or int64 values. Testing the width on each read costs a branch that is always
/// predicted, and spares every loop over ids a second instantiation.
struct IndexArray {
  const void* data = nullptr;
  bool wide = true;

  OPSMITH_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }

  OPSMITH_INLINE const void* address(int64_t i) const {
    return static_cast<const char*>(data) + i * (wide ? 8 : 4);
  }

  /// Calls `body` with a typed pointer, for loops that should vectorise.
  template <class Body>
  OPSMITH_INLINE auto visit(const Body& body) const {
    return wide ? body(static_cast<const int64_t*>(data)) : body(static_cast<const int32_t*>(data));
  }
};

/// Calls `body(T{})` with the element type of `dtype`, which is int32 or int64.
template <class Body>
OPSMITH_INLINE auto with_index_type(DType dtype, const Body& body) {
  return dtype == DType::int64 ? body(int64_t{}) : body(int32_t{});
}

}  // namespace opsmith
