#include "opsmith/quantize.h"

#include "bridge.h"
#include "fbgemm_types.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

constexpr int64_t header_bytes = 4;

Tensor encode(const Check& check, const Tensor& input, const RowType& type,
              const QuantizeRowsOptions& options) {
  const ConstView values = view_of(input);
  check.rank("input", values, 2);
  Tensor out =
      new_tensor({values.size(0), bytes_per_row(type.format, values.size(1))}, ScalarType::Byte);
  quantize_rows(torch_context(), values, type, mutable_view_of(out), options);
  return out;
}

Tensor decode(const Check& check, const Tensor& input, const RowType& type, int64_t width,
              ScalarType dtype, HeaderPlace header) {
  const ConstView rows = view_of(input);
  check.rank("input", rows, 2);
  check.that(width >= 0 && width <= 4 * rows.size(1), "rows of {} bytes cannot hold {} values",
             rows.size(1), width);
  Tensor out = new_tensor({rows.size(0), width}, dtype);
  dequantize_rows(torch_context(), rows, type, mutable_view_of(out), header);
  return out;
}

Tensor quantize(const Tensor& values, const std::string& type) {
  return encode(Check("quantize_rows"), values, parse_row_type(type), {});
}

Tensor dequantize(const Tensor& rows, const std::string& type, int64_t width,
                  std::optional<ScalarType> dtype) {
  return decode(Check("dequantize_rows"), rows, parse_row_type(type), width,
                dtype.value_or(ScalarType::Float), HeaderPlace::first);
}

RowType type_of_bit_rate(const Check& check, int64_t bits) {
  check.that(bits == 2 || bits == 4 || bits == 8, "bit_rate must be 2, 4 or 8, got {}", bits);
  return {bits == 8 ? RowFormat::int8 : bits == 4 ? RowFormat::int4 : RowFormat::int2};
}

Tensor to_fused(const Tensor& input, int64_t bit_rate) {
  const Check check("float_or_half_to_fused_nbit_rowwise");
  const RowType type = type_of_bit_rate(check, bit_rate);
  check.rank("input", view_of(input), 2);
  // The inverse is not told the width, so a byte cannot be left partly empty.
  check.that(input.size(1) * bit_rate % 8 == 0,
             "at {} bits the columns must be a multiple of {}, got {}", bit_rate, 8 / bit_rate,
             input.size(1));
  return encode(
      check, input, type,
      {.header = HeaderPlace::last, .check_values = false, .round_tiny_scales_up = false});
}

Tensor from_fused(const Tensor& input, int64_t bit_rate, int64_t output_dtype,
                  bool scale_bias_last) {
  const Check check("fused_nbit_rowwise_to_float_or_half");
  const RowType type = type_of_bit_rate(check, bit_rate);
  check.rank("input", view_of(input), 2);
  check.that(input.size(1) >= header_bytes, "a row needs 4 bytes for its scale and bias, got {}",
             input.size(1));
  return decode(check, input, type, (input.size(1) - header_bytes) * 8 / bit_rate,
                float_type_of(check, output_dtype),
                scale_bias_last ? HeaderPlace::last : HeaderPlace::first);
}

template <SparseType output>
Tensor from_fused_as(const Tensor& input, int64_t bit_rate) {
  return from_fused(input, bit_rate, output, true);
}

const Family quantize_family{
    bind<quantize>("quantize_rows(Tensor values, str type) -> Tensor"),
    bind<dequantize>(
        "dequantize_rows(Tensor rows, str type, int width, ScalarType? dtype=None) -> Tensor"),
    bind<to_fused>("float_or_half_to_fused_nbit_rowwise(Tensor input, int bit_rate) -> Tensor"),
    bind<from_fused>("fused_nbit_rowwise_to_float_or_half(Tensor input, int bit_rate, int "
                     "output_dtype=0, bool scale_bias_last=True) -> Tensor"),
    bind<from_fused_as<fp32>>("fused_nbit_rowwise_to_float(Tensor input, int bit_rate) -> Tensor"),
    bind<from_fused_as<fp16>>("fused_nbit_rowwise_to_half(Tensor input, int bit_rate) -> Tensor"),
};

}  // namespace
}  // namespace opsmith::bindings
