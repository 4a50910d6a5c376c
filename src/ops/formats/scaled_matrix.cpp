#include "ops/formats/scaled_matrix.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "base/arithmetic.h"
#include "base/half.h"
#include "base/overlap.h"
#include "kernels/formats/kernels.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

void check_factors(const Check& check, std::string_view name, const ConstScaledMatrix& matrix,
                   const MatrixShape& shape) {
  check.that(traits_of(matrix.format).is_integer() && matrix.scales.present() &&
                 matrix.scales.dtype() == DType::int8 && matrix.block_rows == 1,
             "{} has factors, so it needs integer codes, and int8 scales for each row", name);
  const int64_t covered = matrix.factor_columns, block = matrix.block_columns;
  check.that(block > 0 && covered > 0 && covered % block == 0 &&
                 std::has_single_bit(static_cast<uint64_t>(covered / block)),
             "a factor of {} must cover a power of two of its blocks of {}, got {} columns", name,
             block, covered);
  const Dims wanted{shape.rows, (shape.columns / covered + (shape.columns % covered != 0 ? 1 : 0)) *
                                    (matrix.offsets.present() ? 2 : 1)};
  check.that(matrix.factors.dtype() == DType::float16 && matrix.factors.shape() == wanted,
             "the factors of {} must be float16 {}, got {} {}", name, wanted,
             matrix.factors.dtype(), matrix.factors.shape());
}

void check_scales(const Check& check, std::string_view name, const ConstScaledMatrix& matrix,
                  const MatrixShape& shape) {
  const ConstView& scales = matrix.scales;
  const FormatTraits& format = traits_of(matrix.format);
  check.that(!scales.present() || !format.is_float(), "{} is {}, which takes no scales", name,
             name_of(matrix.format));
  check.that((!matrix.offsets.present() && matrix.zero_point == 0) || format.is_integer(),
             "{} is {}, which takes no offsets or zero point", name, name_of(matrix.format));
  const int64_t codes = int64_t{1} << std::min<int64_t>(code_bits(matrix.format), 8);
  check.that(below(matrix.zero_point + (format.is_unsigned() ? 0 : codes / 2), codes),
             "the zero point of {} is {}, which is not a {} code", name, matrix.zero_point,
             name_of(matrix.format));
  check.that(scales.present() || !matrix.offsets.present(), "{} has offsets, so it needs scales",
             name);
  check.that(!matrix.adds_offsets || matrix.offsets.present(), "{} has no offsets to add", name);
  const bool has_factors = matrix.factors.present();
  if (has_factors || matrix.factor_columns != 0) check_factors(check, name, matrix, shape);
  if (!scales.present()) return;
  check.that(has_factors || is_kernel_float(scales.dtype()) || scales.dtype() == DType::uint8,
             "the scales of {} must be float32, float16, bfloat16, or uint8 for e8m0, got {}", name,
             scales.dtype());
  const Dims blocks{shape.row_blocks, shape.column_blocks};
  check.that(
      scales.shape() == blocks || (scales.rank() < 2 && scales.elements() == blocks.product()),
      "{} is {} x {} in blocks of {} x {}, so its scales must have shape {}, got {}", name,
      shape.rows, shape.columns, shape.block_rows, shape.block_columns, blocks, scales.shape());
  const ConstView& offsets = matrix.offsets;
  check.that(
      !offsets.present() || (offsets.shape() == scales.shape() &&
                             offsets.dtype() == scales.dtype() && scales.dtype() != DType::uint8),
      "the offsets of {} must be floats like its scales, {} {}, got {} {}", name, scales.dtype(),
      scales.shape(), offsets.dtype(), offsets.shape());
}

}  // namespace

float scale_value(const std::byte* array, DType dtype, int64_t i) {
  if (dtype == DType::int8) return std::to_integer<int8_t>(array[i]);
  if (dtype != DType::uint8) {
    return with_float_type(
        dtype, [&]<class T>(T) { return to_float(reinterpret_cast<const T*>(array)[i]); });
  }
  const auto code = std::to_integer<uint32_t>(array[i]);
  return code == 255 ? std::numeric_limits<float>::quiet_NaN()
         : code == 0 ? 0x1p-127F
                     : float_from_bits(code << 23);
}

MatrixShape::MatrixShape(const Check& check, std::string_view name,
                         const ConstScaledMatrix& matrix) {
  check.rank(name, matrix.codes, 2);
  const DType dtype = matrix.codes.dtype();
  const FormatTraits& format = traits_of(matrix.format);
  check.that(format.is_float() ? name_of(dtype) == name_of(matrix.format) : size_of(dtype) == 1,
             "{} is {}, so it cannot be held as {}", name, name_of(matrix.format), dtype);
  rows = matrix.codes.size(0);
  const int64_t room = format.codes_in(matrix.codes.size(1) * size_of(dtype));
  columns = matrix.columns == 0 ? room : matrix.columns;
  check.that(columns >= 0 && columns <= room && format.bytes_for(columns) == format.bytes_for(room),
             "{} has shape {}, which does not hold {} {} codes a row", name, matrix.codes.shape(),
             columns, name_of(matrix.format));
  check.that(matrix.block_rows >= 0 && matrix.block_columns >= 0, "the blocks of {} are {} x {}",
             name, matrix.block_rows, matrix.block_columns);
  const auto block = [&](int64_t given, int64_t size) {
    return std::max<int64_t>(given == 0 || !matrix.scales.present() ? size : std::min(given, size),
                             1);
  };
  block_rows = block(matrix.block_rows, rows);
  block_columns = block(matrix.block_columns, columns);
  row_blocks = matrix.block_rows == 0 ? 1 : divide_up(rows, block_rows);
  column_blocks = matrix.block_columns == 0 ? 1 : divide_up(columns, block_columns);
  check_scales(check, name, matrix, *this);
}

ScaledRows::ScaledRows(const MatrixShape& shape, const ConstScaledMatrix& matrix)
    : shape_(shape), matrix_(matrix) {}

void ScaledRows::decode(int64_t row, int64_t first, int64_t count, float* out) const {
  const float* values = code_values(matrix_.format).data();
  const auto* bytes = rows_of(matrix_.codes).at<uint8_t>(row);
  const FormatTraits& format = traits_of(matrix_.format);
  const int bits = format.bits;
  const auto of_block = [](const ConstView& array, int64_t block, float otherwise) {
    return array.present() ? scale_value(array.as<std::byte>(), array.dtype(), block) : otherwise;
  };
  for (int64_t column = first; column < first + count;) {
    const int64_t across = column / shape_.block_columns;
    const int64_t block = row / shape_.block_rows * shape_.column_blocks + across;
    const int64_t end = std::min(first + count, (across + 1) * shape_.block_columns);
    float scale = of_block(matrix_.scales, block, 1), offset = of_block(matrix_.offsets, block, 0);
    if (matrix_.factors.present()) {
      const int64_t each = matrix_.offsets.present() ? 2 : 1;
      const int64_t at = row * matrix_.factors.size(1) + column / matrix_.factor_columns * each;
      scale *= of_block(matrix_.factors, at, 1);
      offset *= of_block(matrix_.factors, at + each - 1, 1);
    }
    // The offset is subtracted, because adding zero would lose the sign of a negative zero.
    const float zero = static_cast<float>(matrix_.zero_point) - (matrix_.adds_offsets ? 0 : offset);
    const std::span decoded(out, end - column);
    if (bits < 8) {
      for (; column < end; ++column) {
        // Where 8 is no multiple of the width, a code may reach into the next byte.
        const int64_t bit = column * bits;
        const int pair = bytes[bit >> 3] | bytes[(bit + bits - 1) >> 3] << 8;
        *out++ = (values[pair >> (bit & 7) & ((1 << bits) - 1)] - zero) * scale;
      }
    } else if (format.is_integer() && !format.is_unsigned()) {
      // Token embeddings are int8, and without the table the compiler vectorizes the loop.
      for (; column < end; ++column)
        *out++ = (static_cast<float>(static_cast<int8_t>(bytes[column])) - zero) * scale;
    } else {
      for (; column < end; ++column) *out++ = (values[bytes[column]] - zero) * scale;
    }
    if (!matrix_.adds_offsets) continue;
    for (float& value : decoded) value += offset;
  }
}

ContiguousMatrix::ContiguousMatrix(const Context& context, const ConstScaledMatrix& matrix)
    : ConstScaledMatrix(matrix),
      own_codes_(context, matrix.codes, 1),
      own_scales_(context, matrix.scales),
      own_offsets_(context, matrix.offsets),
      own_factors_(context, matrix.factors) {
  codes = own_codes_;
  scales = own_scales_;
  offsets = own_offsets_;
  factors = own_factors_;
}

void dequantize(const Context& context, const ConstScaledMatrix& matrix, View out) {
  const Check check("dequantize");
  const MatrixShape given(check, "the matrix", matrix);
  check.shape("out", out, {given.rows, given.columns});
  check.kernel_float("out", out);
  check.contiguous_rows("out", out);
  check.writable("out", out);
  check_apart(check, {{"out", out}},
              {{"codes", matrix.codes},
               {"scales", matrix.scales},
               {"offsets", matrix.offsets},
               {"factors", matrix.factors}});
  const auto convert = format_kernels(context.isa()).convert;
  const ContiguousMatrix contiguous(context, matrix);
  const ScaledRows coded(given, contiguous);
  const Rows codes = rows_of(contiguous.codes);
  const Rows rows = rows_of(out);
  for_each_range(context, given.rows, 16 * given.columns, [&](int64_t first, int64_t last) {
    std::array<float, 1024> values;
    for (int64_t r = first; r < last; ++r) {
      if (traits_of(matrix.format).is_float()) {
        convert(codes.at(r), codes.dtype, given.columns, rows.at(r), rows.dtype);
        continue;
      }
      for (int64_t column = 0; column < given.columns; column += std::ssize(values)) {
        const int64_t count = std::min<int64_t>(std::ssize(values), given.columns - column);
        coded.decode(r, column, count, values.data());
        convert(values.data(), DType::float32, count, rows.at(r) + column * size_of(rows.dtype),
                rows.dtype);
      }
    }
  });
}

}  // namespace opsmith
