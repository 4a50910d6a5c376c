// The formats in which FBGEMM sends pooled embeddings between ranks.

#include <limits>

#include "base/check.h"
#include "base/unaligned.h"
#include "kernels/formats/kernels.h"
#include "kernels/serving/row_codecs.h"
#include "kernels/serving/row_format.h"
#include "ops/common/contiguous.h"
#include "opsmith/quantize.h"
#include "runtime/caches.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace {

constexpr int64_t wide_header = sizeof(WideRowHeader);

/// Calls `body(from, to)` on matching stretches of two arrays, each given as one row.
void for_each_stretch(const Check& check, const Context& context, const ConstView& from,
                      const View& to, DType dtype,
                      FunctionRef<void(const Rows&, const Rows&)> body) {
  check.output("out", to, dtype, from.shape());
  const Contiguous input(context, from);
  for_each_share(context, from.elements(), size_of(from.dtype()) + size_of(dtype),
                 [&](int64_t first, int64_t last) {
                   const auto stretch = [&](const ConstView& view) {
                     const std::byte* start = view.as<std::byte>() + first * size_of(view.dtype());
                     return rows_of({start, view.dtype(), {1, last - first}});
                   };
                   body(stretch(input), stretch(to));
                 });
}

/// `exponents` is how far above zero the greatest exponent may be for the arithmetic to hold.
RowType hfp8_type(const Check& check, const Hfp8Format& format, int64_t exponents) {
  check.that(format.exponent_bits >= 1 && format.exponent_bits <= 7,
             "ebits must be from 1 to 7, got {}", format.exponent_bits);
  const int64_t least = (int64_t{1} << format.exponent_bits) - exponents;
  check.that(format.exponent_bias >= least && format.exponent_bias <= 126,
             "with {} exponent bits, exponent_bias must be from {} to 126, got {}",
             format.exponent_bits, least, format.exponent_bias);
  return {RowFormat::fp8, format.exponent_bits, format.exponent_bias};
}

}  // namespace

void quantize_fused_8bit(const Context& context, ConstView values, View out) {
  const Check check("float_or_half_to_fused_8bit_rowwise");
  check.rank("values", values, 2);
  check.kernel_float("values", values);
  const int64_t width = values.size(1);
  check.output("out", out, DType::uint8, {values.size(0), width + wide_header});
  const Contiguous input(context, values, 1);
  const CodedRows coded{rows_of(out), {}, width, 0};
  for_each_range(context, values.size(0), 8 * width, [&](int64_t first, int64_t last) {
    if (width > 0)
      return row_codec_kernels(context.isa()).encode_wide_rows(rows_of(input), coded, first, last);
    // This is what FBGEMM's search for the range of no values leaves.
    const WideRowHeader header{-std::numeric_limits<float>::infinity(),
                               std::numeric_limits<float>::max()};
    for (int64_t r = first; r < last; ++r) write_unaligned(coded.rows.at(r), header);
  });
}

void dequantize_fused_8bit(const Context& context, ConstView rows, View out, HeaderPlace header) {
  const Check check("fused_8bit_rowwise_to_float_or_half");
  check.rank("out", out, 2);
  check.kernel_float("out", out);
  check.contiguous_rows("out", out);
  const int64_t width = out.size(1);
  check.shape("rows", rows, {out.size(0), width + wide_header});
  check.dtype("rows", rows, DType::uint8);
  if (width == 0) return;
  const Contiguous input(context, rows, 1);
  const bool leads = header == HeaderPlace::first;
  const CodedRows coded{rows_of(input), {}, leads ? 0 : width, leads ? wide_header : 0};
  for_each_range(context, rows.size(0), 5 * width, [&](int64_t first, int64_t last) {
    row_codec_kernels(context.isa()).decode_wide_rows(coded, rows_of(out), first, last);
  });
}

void quantize_bfloat16(const Context& context, ConstView values, View out) {
  const Check check("float_to_bfloat16_quantized");
  check.dtype("input", values, DType::float32);
  for_each_stretch(check, context, values, out, DType::bfloat16,
                   [&](const Rows& from, const Rows& to) {
                     row_codec_kernels(context.isa())
                         .round_half_away(from.at<float>(0), from.width, to.at<BFloat16>(0),
                                          out.bytes() >= cache_sizes().shared / 4);
                   });
}

void dequantize_bfloat16(const Context& context, ConstView values, View out) {
  const Check check("bfloat16_quantized_to_float");
  check.dtype("input", values, DType::bfloat16);
  for_each_stretch(
      check, context, values, out, DType::float32, [&](const Rows& from, const Rows& to) {
        format_kernels(context.isa()).convert(from.data, from.dtype, from.width, to.data, to.dtype);
      });
}

void quantize_hfp8(const Context& context, ConstView values, const Hfp8Format& format, float limit,
                   View out) {
  const Check check("float_to_hfp8_quantized");
  check.kernel_float("input", values);
  check.that(limit >= 0, "max_pos must not be negative, got {}", limit);
  // The encoder adds a number 2^23 times the spacing of the values, which must stay finite.
  const RowType type = hfp8_type(check, format, 105);
  for_each_stretch(
      check, context, values, out, DType::uint8, [&](const Rows& from, const Rows& to) {
        row_codec_kernels(context.isa()).encode_rows(from, {to, type, 0, 0, false, limit}, 0, 1);
      });
}

void dequantize_hfp8(const Context& context, ConstView codes, const Hfp8Format& format, View out) {
  const Check check("hfp8_quantized_to_float");
  check.dtype("input", codes, DType::uint8);
  const RowType type = hfp8_type(check, format, 127);
  for_each_stretch(check, context, codes, out, DType::float32,
                   [&](const Rows& from, const Rows& to) {
                     row_codec_kernels(context.isa()).decode_rows({from, type, 0, 0}, to, 0, 1);
                   });
}

}  // namespace opsmith
