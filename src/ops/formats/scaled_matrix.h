#pragma once

#include <cstdint>

#include "base/check.h"
#include "base/rows.h"
#include "formats/table.h"
#include "ops/common/contiguous.h"

namespace opsmith {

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

/// The same matrix, with contiguous rows of codes and contiguous scales and offsets.
class ContiguousMatrix : public ConstScaledMatrix {
 public:
  ContiguousMatrix(const Context& context, const ConstScaledMatrix& matrix);

 private:
  Contiguous own_codes_;
  Contiguous own_scales_;
  Contiguous own_offsets_;
  Contiguous own_factors_;
};

/// Whether the matrix has parts that only `dequantize` and packed weights take.
inline bool has_foreign_scales(const ConstScaledMatrix& matrix) {
  return matrix.adds_offsets || matrix.factors.present();
}

/// Reads the values of such a matrix, in a format of at most 8 bits. It borrows both arguments.
class ScaledRows {
 public:
  ScaledRows(const MatrixShape& shape, const ConstScaledMatrix& matrix);

  void decode(int64_t row, int64_t first, int64_t count, float* out) const;

 private:
  const MatrixShape& shape_;
  const ConstScaledMatrix& matrix_;
};

}  // namespace opsmith
