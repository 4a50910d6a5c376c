#pragma once

#include <vector>

#include "base/arithmetic.h"
#include "formats/table.h"
#include "opsmith/linear.h"
#include "support/testing.h"

namespace opsmith::test {

inline bool is_integer(NumberFormat format) { return traits_of(format).is_integer(); }

/// The arrays of a scaled matrix.
struct Stored {
  Stored(NumberFormat format, int64_t rows, int64_t columns, int64_t group, DType scale_dtype,
         bool has_offsets) {
    using enum NumberFormat;
    if (code_bits(format) > 8) {
      codes = Array(format == float32   ? DType::float32
                    : format == float16 ? DType::float16
                                        : DType::bfloat16,
                    Dims{rows, columns});
    } else {
      codes = Array(DType::uint8, Dims{rows, divide_up(columns * code_bits(format), 8)});
      scales = Array(scale_dtype, Dims{rows, group == 0 ? 1 : divide_up(columns, group)});
      if (has_offsets) offsets = scales.clone();
    }
    matrix = {codes,
              format,
              columns,
              scales,
              offsets,
              1,
              scales.present() ? group : 0,
              format == uint8   ? 128
              : format == uint4 ? 8
                                : 0};
  }

  Array codes, scales, offsets;
  ScaledMatrix matrix;
};

inline Array packed_of(const Context& context, const ScaledMatrix& weights) {
  Array packed(DType::uint8, Dims{packed_weights_bytes(context.isa(), weights)});
  pack_weights(context, weights, packed);
  return packed;
}

/// What `quantize_input` makes of the rows.
inline std::vector<double> dynamically_rounded(const Context& context, const Array& x) {
  const Array codes(DType::int8, x.shape()), scales(DType::float32, Dims{x.size(0)}),
      zeros(DType::int32, Dims{x.size(0)});
  quantize_rows_dynamically(context, x, codes, scales, zeros);
  auto values = codes.values();
  for (int64_t i = 0; i < x.elements(); ++i)
    values[i] = (values[i] - zeros.get(i / x.size(1))) * scales.get(i / x.size(1));
  return values;
}

}  // namespace opsmith::test
