#pragma once

// The counterparts of contiguous.h for plans: copies that are phases, into the workspace.

#include "base/index_array.h"
#include "runtime/planner.h"

namespace opsmith {

/// Adds a phase that copies between arrays of one shape and element size, whatever their strides.
void add_copy(Planner& planner, const Array& from, const Array& to);

/// The array itself if its axes from `first_axis` on are contiguous, and otherwise a copy.
Array contiguous_input(Planner& planner, const Array& array, int first_axis = 0);

/// An output to write as if it were contiguous. `commit` adds the copy to its place, if it is not.
class PlannedOutput : public Array {
 public:
  PlannedOutput(Planner& planner, const Array& array, int first_axis = 0)
      : Array(!array.present() || array.contiguous(first_axis)
                  ? array
                  : planner.temporary(array.dtype(), array.shape())),
        target_(!array.present() || array.contiguous(first_axis) ? Array() : array) {}

  void commit(Planner& planner) const {
    if (target_.present()) add_copy(planner, *this, target_);
  }

 private:
  Array target_;
};

/// For a contiguous array of int32 or int64.
inline IndexArray indices_of(const Frame& frame, const Array& array) {
  return {frame.at(array.place), array.dtype() == DType::int64};
}

/// The same memory under another shape. The array must be contiguous.
inline Array reshaped(const Array& array, const Dims& shape) {
  return array.present() ? Array(array.place, array.dtype(), shape) : array;
}

}  // namespace opsmith
