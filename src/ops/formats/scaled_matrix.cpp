#include "ops/formats/scaled_matrix.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/arithmetic.h"
#include "base/half.h"
#include "base/overlap.h"
#include "kernels/formats/kernels.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

struct Description {
  std::string_view name;
  int64_t bits;
};

// In the order of the enumeration.
constexpr auto descriptions = std::to_array<Description>({{"float32", 32},
                                                          {"float16", 16},
                                                          {"bfloat16", 16},
                                                          {"int8", 8},
                                                          {"uint8", 8},
                                                          {"int4", 4},
                                                          {"uint4", 4},
                                                          {"fp8_e4m3", 8},
                                                          {"fp8_e5m2", 8},
                                                          {"hifloat8", 8},
                                                          {"fp4_e2m1", 4}});

constexpr float nan = std::numeric_limits<float>::quiet_NaN();

float minifloat_value(int code, int bits, int mantissa_bits, int bias) {
  const int magnitude = code % (1 << (bits - 1));
  const int exponent = magnitude >> mantissa_bits;
  const int significand =
      magnitude % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
  const float value =
      std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - bias - mantissa_bits);
  return magnitude == code ? value : -value;
}

float hifloat8_value(int code) {
  if (code >= 128) return code == 128 ? nan : -hifloat8_value(code - 128);
  if (code == 0x6f) return std::numeric_limits<float>::infinity();
  if (code < 8) return code == 0 ? 0 : std::ldexp(1.0F, code - 23);
  // A prefix says how many bits the exponent has. They are its sign, then those below a leading 1.
  const int exponent_bits = code >= 0x60   ? 4
                            : code >= 0x40 ? 3
                            : code >= 0x20 ? 2
                            : code >= 0x10 ? 1
                                           : 0;
  const int steps = 8 >> std::max(exponent_bits - 2, 0);
  const int leading = (1 << exponent_bits) / 2;
  const int field = code / steps % (1 << exponent_bits);
  const int exponent = exponent_bits == 0 ? 0 : field < leading ? leading + field : -field;
  return std::ldexp(1 + static_cast<float>(code % steps) / static_cast<float>(steps), exponent);
}

float code_value(NumberFormat format, int code) {
  switch (format) {
    case NumberFormat::int8:
      return static_cast<int8_t>(code);
    case NumberFormat::int4:
      return static_cast<float>((code % 16 ^ 8) - 8);
    case NumberFormat::fp8_e4m3:
      return code % 128 == 127 ? nan : minifloat_value(code, 8, 3, 7);
    case NumberFormat::fp8_e5m2:
      return to_float(Float16{static_cast<uint16_t>(code << 8)});
    case NumberFormat::hifloat8:
      return hifloat8_value(code);
    case NumberFormat::fp4_e2m1:
      return minifloat_value(code % 16, 4, 1, 1);
    default:
      return static_cast<float>(code);
  }
}

void check_scales(const Check& check, std::string_view name, const ConstScaledMatrix& matrix,
                  const MatrixShape& shape) {
  const ConstView& scales = matrix.scales;
  check.that(!scales.present() || !is_float_format(matrix.format),
             "{} is {}, which takes no scales", name, name_of(matrix.format));
  check.that(
      (!matrix.offsets.present() && matrix.zero_point == 0) || is_integer_format(matrix.format),
      "{} is {}, which takes no offsets or zero point", name, name_of(matrix.format));
  const int64_t codes = int64_t{1} << std::min<int64_t>(code_bits(matrix.format), 8);
  check.that(below(matrix.zero_point + (is_unsigned_format(matrix.format) ? 0 : codes / 2), codes),
             "the zero point of {} is {}, which is not a {} code", name, matrix.zero_point,
             name_of(matrix.format));
  check.that(scales.present() || !matrix.offsets.present(), "{} has offsets, so it needs scales",
             name);
  if (!scales.present()) return;
  check.that(is_kernel_float(scales.dtype()) || scales.dtype() == DType::uint8,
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
                             offsets.dtype() == scales.dtype() && is_kernel_float(scales.dtype())),
      "the offsets of {} must be floats like its scales, {} {}, got {} {}", name, scales.dtype(),
      scales.shape(), offsets.dtype(), offsets.shape());
}

}  // namespace

std::string_view name_of(NumberFormat format) {
  return descriptions.at(static_cast<size_t>(format)).name;
}
int64_t code_bits(NumberFormat format) { return descriptions.at(static_cast<size_t>(format)).bits; }

NumberFormat parse_number_format(std::string_view name) {
  const auto* found = std::ranges::find(descriptions, name, &Description::name);
  if (found != descriptions.end()) return static_cast<NumberFormat>(found - descriptions.begin());
  std::string known;
  for (const Description& format : descriptions)
    known += format_text(known.empty() ? "{}" : ", {}", format.name);
  Check("opsmith").fail("a number format must be one of {}; got '{}'", known, name);
}

const std::array<float, 256>& code_values(NumberFormat format) {
  static const auto tables = [] {
    std::array<std::array<float, 256>, descriptions.size()> made{};
    for (size_t f = 0; f < made.size(); ++f) {
      for (int code = 0; code < 256; ++code)
        made[f][code] = code_value(static_cast<NumberFormat>(f), code);
    }
    return made;
  }();
  return tables[static_cast<size_t>(format)];
}

float scale_value(const std::byte* array, DType dtype, int64_t i) {
  if (dtype != DType::uint8) {
    return with_float_type(
        dtype, [&]<class T>(T) { return to_float(reinterpret_cast<const T*>(array)[i]); });
  }
  const auto code = std::to_integer<uint32_t>(array[i]);
  return code == 255 ? nan : code == 0 ? 0x1p-127F : float_from_bits(code << 23);
}

MatrixShape::MatrixShape(const Check& check, std::string_view name,
                         const ConstScaledMatrix& matrix) {
  check.rank(name, matrix.codes, 2);
  const DType dtype = matrix.codes.dtype();
  const int64_t bits = code_bits(matrix.format);
  check.that(bits > 8 ? name_of(dtype) == name_of(matrix.format) : size_of(dtype) == 1,
             "{} is {}, so it cannot be held as {}", name, name_of(matrix.format), dtype);
  rows = matrix.codes.size(0);
  const int64_t room = matrix.codes.size(1) * (bits == 4 ? 2 : 1);
  columns = matrix.columns == 0 ? room : matrix.columns;
  check.that(columns == room || (bits == 4 && columns == room - 1 && room > 0),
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

ScaledRows::ScaledRows(const Check& check, const Context& context, std::string_view name,
                       const ConstScaledMatrix& matrix)
    : MatrixShape(check, name, matrix),
      format_(matrix.format),
      zero_point_(static_cast<float>(matrix.zero_point)),
      codes_(context, matrix.codes, 1),
      scales_(context, matrix.scales),
      offsets_(context, matrix.offsets) {}

void ScaledRows::decode(int64_t row, int64_t first, int64_t count, float* out) const {
  const float* values = code_values(format_).data();
  const auto* bytes = codes().at<uint8_t>(row);
  const bool nibbles = code_bits(format_) == 4;
  for (int64_t column = first; column < first + count;) {
    const int64_t block = row / block_rows * column_blocks + column / block_columns;
    const int64_t end = std::min(first + count, (column / block_columns + 1) * block_columns);
    const float scale =
        scales_.present() ? scale_value(scales_.as<std::byte>(), scales_.dtype(), block) : 1;
    const float offset =
        offsets_.present() ? scale_value(offsets_.as<std::byte>(), offsets_.dtype(), block) : 0;
    // Subtracted, because adding zero would lose the sign of a negative zero.
    const float zero = zero_point_ - offset;
    if (nibbles) {
      for (; column < end; ++column)
        *out++ = (values[bytes[column >> 1] >> (column & 1) * 4 & 15] - zero) * scale;
    } else if (format_ == NumberFormat::int8) {
      // Token embeddings are int8, and without the table the compiler vectorizes the loop.
      for (; column < end; ++column)
        *out++ = (static_cast<float>(static_cast<int8_t>(bytes[column])) - zero) * scale;
    } else {
      for (; column < end; ++column) *out++ = (values[bytes[column]] - zero) * scale;
    }
  }
}

void dequantize(const Context& context, const ConstScaledMatrix& matrix, View out) {
  const Check check("dequantize");
  const ScaledRows given(check, context, "the matrix", matrix);
  check.shape("out", out, {given.rows, given.columns});
  check.kernel_float("out", out);
  check.contiguous_rows("out", out);
  check.writable("out", out);
  check_apart(check, {{"out", out}},
              {{"codes", matrix.codes}, {"scales", matrix.scales}, {"offsets", matrix.offsets}});
  const auto convert = format_kernels(context.isa()).convert;
  const Rows codes = given.codes();
  const Rows rows = rows_of(out);
  for_each_range(context, given.rows, 16 * given.columns, [&](int64_t first, int64_t last) {
    std::array<float, 1024> values;
    for (int64_t r = first; r < last; ++r) {
      if (is_float_format(matrix.format)) {
        convert(codes.at(r), codes.dtype, given.columns, rows.at(r), rows.dtype);
        continue;
      }
      for (int64_t column = 0; column < given.columns; column += std::ssize(values)) {
        const int64_t count = std::min<int64_t>(std::ssize(values), given.columns - column);
        given.decode(r, column, count, values.data());
        convert(values.data(), DType::float32, count, rows.at(r) + column * size_of(rows.dtype),
                rows.dtype);
      }
    }
  });
}

}  // namespace opsmith
