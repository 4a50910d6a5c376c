#pragma once

// A scaled matrix travels as its three tensors, its format, and four integers: columns, block rows,
// block columns and zero point.

#include "bridge.h"
#include "opsmith/number_formats.h"

namespace opsmith::bindings {

template <class Void>
BasicScaledMatrix<Void> described(BasicView<Void> codes, BasicView<Void> scales,
                                  BasicView<Void> offsets, std::string_view format,
                                  const Ints& layout) {
  Check("opsmith").that(
      layout.size() == 4,
      "a layout is columns, block rows, block columns and zero point, got {} numbers",
      layout.size());
  return {codes,    parse_number_format(format), layout[0], scales, offsets, layout[1], layout[2],
          layout[3]};
}

inline ConstScaledMatrix matrix_of(const Tensor& codes, const OptionalTensor& scales,
                                   const OptionalTensor& offsets, std::string_view format,
                                   const Ints& layout) {
  return described(view_of(codes), view_of(scales), view_of(offsets), format, layout);
}

inline ScaledMatrix mutable_matrix_of(const Tensor& codes, const OptionalTensor& scales,
                                      const OptionalTensor& offsets, std::string_view format,
                                      const Ints& layout) {
  return described(mutable_view_of(codes), mutable_view_of(scales), mutable_view_of(offsets),
                   format, layout);
}

}  // namespace opsmith::bindings
