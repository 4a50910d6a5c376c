#pragma once

// Where a value lies during a run. Views of it are other strides on the same storage.

#include <cstdint>
#include <optional>

#include "opsmith/scaled_view.h"

namespace opsmith::graph {

struct Slot {
  bool present() const { return layout.present(); }
  const Dims& shape() const { return layout.shape(); }
  int rank() const { return layout.rank(); }
  /// As the operators' planning functions take it.
  ScaledView scaled() const {
    return {View(nullptr, layout.dtype(), shape(), layout.strides()),
            codes.value_or(Quantization{})};
  }

  /// Its axes from the outermost in memory to the innermost. If it repeats elements, that says
  /// little, and they are in their natural order.
  Dims order() const;

  Slot permuted(const Dims& order) const;
  Slot sliced(int axis, int64_t first, int64_t count, int64_t step = 1) const;
  Slot expanded(const Dims& shape) const;
  /// Absent if no strides give that shape.
  std::optional<Slot> reshaped(const Dims& shape) const;
  /// With a size of 1 along each axis that only repeats an element.
  Slot without_repeats() const;

  ConstView layout{};  ///< It has no address, and its type is uint8 if there are codes.
  std::optional<Quantization> codes{};
  int32_t storage = -1;
  int64_t offset = 0;  ///< In bytes.
};

/// 0, 1, 2 and so on.
Dims natural_order(int rank);
/// The same, with some axes moved to the end.
Dims order_ending_with(int rank, std::span<const int64_t> last);
/// `order`, with one axis moved to the front.
Dims order_starting_with(int64_t first, const Dims& order);
Dims inverse_order(const Dims& order);

}  // namespace opsmith::graph
