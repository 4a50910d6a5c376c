#pragma once

#include <array>
#include <cstdint>

#include "base/check.h"
#include "base/rows.h"
#include "ops/common/contiguous.h"
#include "opsmith/number_formats.h"

namespace opsmith {

inline bool is_float_format(NumberFormat format) { return code_bits(format) > 8; }
inline bool is_integer_format(NumberFormat format) {
  return format >= NumberFormat::int8 && format <= NumberFormat::uint4;
}
inline bool is_unsigned_format(NumberFormat format) {
  return format == NumberFormat::uint8 || format == NumberFormat::uint4;
}

/// The value of each code of a format of 8 or 4 bits.
const std::array<float, 256>& code_values(NumberFormat format);

/// Element `i` of an array of scales or offsets.
float scale_value(const std::byte* array, DType dtype, int64_t i);

/// The sizes of a scaled matrix whose description has been checked.
struct MatrixShape {
  MatrixShape(const Check& check, std::string_view name, const ConstScaledMatrix& matrix);

  int64_t rows;
  int64_t columns;
  int64_t block_rows;  ///< Both are at least 1.
  int64_t block_columns;
  int64_t row_blocks;
  int64_t column_blocks;
};

/// A checked matrix whose rows can be read.
class ScaledRows : public MatrixShape {
 public:
  ScaledRows(const Check& check, const Context& context, std::string_view name,
             const ConstScaledMatrix& matrix);

  Rows codes() const { return rows_of(codes_); }
  /// Both are contiguous, or absent.
  const ConstView& scales() const { return scales_; }
  const ConstView& offsets() const { return offsets_; }
  /// Writes the values of `count` columns of a row, for a format of 8 or 4 bits.
  void decode(int64_t row, int64_t first, int64_t count, float* out) const;

 private:
  NumberFormat format_;
  float zero_point_;
  Contiguous codes_;
  Contiguous scales_;
  Contiguous offsets_;
};

}  // namespace opsmith
