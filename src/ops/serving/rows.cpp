#include "ops/serving/rows.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <limits>

#include "base/arithmetic.h"
#include "base/half.h"
#include "kernels/serving/row_codecs.h"
#include "kernels/serving/row_format.h"
#include "ops/common/contiguous.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

// In the order of the enumeration.
constexpr auto format_names =
    std::to_array<std::string_view>({"float32", "float16", "int8", "int4", "int2", "fp8"});

CodedRows coded_rows(const ConstView& rows, const RowType& type, int64_t width, HeaderPlace place) {
  const int64_t header = has_header(type.format) ? sizeof(RowHeader) : 0;
  if (place == HeaderPlace::first) return {rows_of(rows), type, 0, header};
  return {rows_of(rows), type, bytes_per_row(type.format, width) - header, 0};
}

void check_magnitudes(const Check& check, const Context& context, const Rows& values,
                      RowFormat format) {
  constexpr float largest_half = 65504;
  const float limit = format == RowFormat::fp8 ? std::numeric_limits<float>::max() : largest_half;
  for_each_range(context, values.count, values.width * 4, [&](int64_t first, int64_t last) {
    if (row_codec_kernels(context.isa()).rows_within(values, first, last, limit)) return;
    with_float_type(values.dtype, [&]<class Element>(Element) {
      for (int64_t r = first; r < last; ++r) {
        for (int64_t column = 0; column < values.width; ++column) {
          const double value = to_float(values.at<Element>(r)[column]);
          check.that(std::abs(value) <= limit, "values[{}, {}] is {}, which {} rows cannot hold", r,
                     column, value, name_of(format));
        }
      }
    });
  });
}

// A row of no values is only its header. As in FBGEMM, the least of no values is infinite.
void write_empty_rows(const Rows& out, RowFormat format) {
  if (!has_header(format)) return;
  constexpr float least = std::numeric_limits<float>::infinity();
  const RowHeader header{.scale = from_float<Float16>(-least), .bias = from_float<Float16>(least)};
  for (int64_t r = 0; r < out.count; ++r) std::memcpy(out.at(r), &header, sizeof(header));
}

}  // namespace

std::string_view name_of(RowFormat format) { return format_names.at(static_cast<size_t>(format)); }

std::string name_of(const RowType& type) {
  if (type.format != RowFormat::fp8) return std::string(name_of(type.format));
  return format_text("fp8_e{}b{}", type.fp8_exponent_bits, type.fp8_exponent_bias);
}

RowType parse_row_type(std::string_view name) {
  if (const auto* found = std::ranges::find(format_names, name); found != format_names.end()) {
    return {static_cast<RowFormat>(found - format_names.begin())};
  }
  const Check check("opsmith");
  int bits = 0;
  int bias = 0;
  const bool parsed = std::sscanf(std::string(name).c_str(), "fp8_e%1db%3d", &bits, &bias) == 2;
  const RowType type{RowFormat::fp8, bits, bias};
  check.that(parsed && name_of(type) == name,
             "a row type must be float32, float16, int8, int4, int2, fp8, or fp8 with its exponent "
             "bits and bias, such as fp8_e5b15; got '{}'",
             name);
  check_row_type(check, type);
  return type;
}

int64_t bytes_per_row(RowFormat format, int64_t width) {
  const int64_t header = has_header(format) ? sizeof(RowHeader) : 0;
  return header + divide_up(width * bits_per_value(format), 8);
}

void check_row_type(const Check& check, const RowType& type) {
  if (type.format != RowFormat::fp8) return;
  check.that(type.fp8_exponent_bits >= 1 && type.fp8_exponent_bits <= 7,
             "fp8_exponent_bits must be from 1 to 7, got {}", type.fp8_exponent_bits);
  check.that(type.fp8_exponent_bias >= 1 && type.fp8_exponent_bias <= 126,
             "fp8_exponent_bias must be from 1 to 126, got {}", type.fp8_exponent_bias);
}

void quantize_rows(const Check& check, const Context& context, const ConstView& values,
                   const RowType& type, const View& out, const QuantizeRowsOptions& options) {
  check_row_type(check, type);
  // The encoder adds a number 2^23 times the spacing of the values, which must stay finite.
  check.that(type.format != RowFormat::fp8 ||
                 (1 << type.fp8_exponent_bits) - type.fp8_exponent_bias <= 105,
             "encoding with 7 exponent bits needs fp8_exponent_bias of 23 or more, got {}",
             type.fp8_exponent_bias);
  check.rank("values", values, 2);
  check.kernel_float("values", values);
  const int64_t width = values.size(1);
  check.shape("out", out, {values.size(0), bytes_per_row(type.format, width)});
  check.dtype("out", out, DType::uint8);
  check.contiguous_rows("out", out);
  if (width == 0) return write_empty_rows(rows_of(out), type.format);

  const Contiguous input(context, values, 1);
  const Rows rows = rows_of(input);
  if (options.check_values && type.format != RowFormat::float32) {
    check_magnitudes(check, context, rows, type.format);
  }
  CodedRows coded = coded_rows(out, type, width, options.header);
  coded.round_tiny_scales_up = options.round_tiny_scales_up;
  for_each_range(context, rows.count, 8 * width, [&](int64_t first, int64_t last) {
    row_codec_kernels(context.isa()).encode_rows(rows, coded, first, last);
  });
}

void quantize_rows(const Context& context, ConstView values, const RowType& type, View out,
                   const QuantizeRowsOptions& options) {
  quantize_rows(Check("quantize_rows"), context, values, type, out, options);
}

void dequantize_rows(const Context& context, ConstView rows, const RowType& type, View out,
                     HeaderPlace header) {
  const Check check("dequantize_rows");
  check_row_type(check, type);
  check.rank("rows", rows, 2);
  check.dtype("rows", rows, DType::uint8);
  check.rank("out", out, 2);
  check.kernel_float("out", out);
  check.contiguous_rows("out", out);
  const int64_t width = out.size(1);
  check.that(rows.size(0) == out.size(0) && rows.size(1) >= bytes_per_row(type.format, width),
             "an output of shape {} needs as many {} rows of {} bytes, got shape {}", out.shape(),
             name_of(type.format), bytes_per_row(type.format, width), rows.shape());
  if (width == 0) return;

  const Contiguous input(context, rows, 1);
  const CodedRows coded = coded_rows(input, type, width, header);
  for_each_range(context, rows.size(0), 5 * width, [&](int64_t first, int64_t last) {
    row_codec_kernels(context.isa()).decode_rows(coded, rows_of(out), first, last);
  });
}

}  // namespace opsmith
