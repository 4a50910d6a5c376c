#pragma once

#include "base/index_array.h"
#include "opsmith/context.h"
#include "opsmith/memory.h"
#include "opsmith/view.h"

namespace opsmith {

/// Copies between views of one shape and element size, whatever their strides.
void copy_elements(const Context& context, const ConstView& from, const View& to);

/// An input whose axes from `first_axis` on are contiguous: the caller's own memory if it already
/// is, and otherwise a copy.
class Contiguous : public ConstView {
 public:
  Contiguous() = default;
  Contiguous(const Context& context, const ConstView& view, int first_axis = 0);

  /// All the elements as a vector. Needs `first_axis` to have been 0.
  ConstView flat() const { return {data(), dtype(), {elements()}}; }

  /// For an int32 or int64 input.
  IndexArray indices() const { return {data(), dtype() == DType::int64}; }

 private:
  Buffer copy_;
};

/// An output to write as if it were contiguous. `commit` copies it to its place, if it was not.
class ContiguousOutput : public View {
 public:
  explicit ContiguousOutput(const View& view);
  void commit(const Context& context) const;

 private:
  View place_;
  Buffer copy_;
};

}  // namespace opsmith
