#include "bridge.h"
#include "fbgemm_types.h"
#include "ops/common/contiguous.h"
#include "opsmith/quantize.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

/// Calls `convert(rows, out)` with all the leading axes as one. The last axis changes by `growth`.
Tensor convert_rows(const Check& check, const Tensor& input, int64_t growth, ScalarType dtype,
                    const auto& convert) {
  const ConstView given = view_of(input);
  check.that(given.rank() >= 2, "input must have >= 2 dimension(s), got shape {}", given.shape());
  Dims shape = given.shape();
  int64_t& width = shape[shape.rank() - 1];
  check.that(width + growth >= 0, "a row needs {} bytes for its scale and bias, got {}", -growth,
             width);
  const int64_t columns = std::exchange(width, 1), rows = shape.product();
  width = columns + growth;
  Tensor out = new_tensor(shape, dtype);
  const Contiguous packed(torch_context(), given);
  const View written = mutable_view_of(out);
  convert(ConstView(packed.data(), packed.dtype(), {rows, columns}),
          View(written.data(), written.dtype(), {rows, width}));
  return out;
}

Tensor to_fused_8bit(const Tensor& input) {
  return convert_rows(
      Check("float_or_half_to_fused_8bit_rowwise"), input, 8, ScalarType::Byte,
      [](ConstView rows, View out) { quantize_fused_8bit(torch_context(), rows, out); });
}

Tensor from_fused_8bit(const Tensor& input, int64_t output_dtype, bool scale_bias_last,
                       bool float_header) {
  const Check check("fused_8bit_rowwise_to_float_or_half");
  check.that(float_header || !scale_bias_last,
             "quant_padding_float_type=False only works with scale_bias_last=False");
  const HeaderPlace place = scale_bias_last ? HeaderPlace::last : HeaderPlace::first;
  return convert_rows(check, input, float_header ? -8 : -4, float_type_of(check, output_dtype),
                      [&](ConstView rows, View out) {
                        if (float_header)
                          return dequantize_fused_8bit(torch_context(), rows, out, place);
                        dequantize_rows(torch_context(), rows, {RowFormat::int8}, out, place);
                      });
}

template <SparseType output>
Tensor from_fused_8bit_as(const Tensor& input) {
  return from_fused_8bit(input, output, true, true);
}

Tensor convert_elements(const Tensor& input, ScalarType dtype, const auto& convert) {
  const ConstView given = view_of(input);
  Tensor out = new_tensor(given.shape(), dtype);
  convert(torch_context(), given, mutable_view_of(out));
  return out;
}

Tensor to_bfloat16(const Tensor& input) {
  return convert_elements(input, ScalarType::BFloat16, quantize_bfloat16);
}

Tensor from_bfloat16(const Tensor& input) {
  return convert_elements(input, ScalarType::Float, dequantize_bfloat16);
}

Tensor to_hfp8(const Tensor& input, int64_t bits, int64_t bias, double limit) {
  return convert_elements(
      input, ScalarType::Byte, [&](const Context& context, ConstView from, View to) {
        quantize_hfp8(context, from, {bits, bias}, static_cast<float>(limit), to);
      });
}

Tensor from_hfp8(const Tensor& input, int64_t bits, int64_t bias) {
  return convert_elements(input, ScalarType::Float,
                          [&](const Context& context, ConstView from, View to) {
                            dequantize_hfp8(context, from, {bits, bias}, to);
                          });
}

const Family exchange_formats_family{
    bind<to_fused_8bit>("float_or_half_to_fused_8bit_rowwise(Tensor t) -> Tensor"),
    bind<from_fused_8bit>(
        "fused_8bit_rowwise_to_float_or_half(Tensor input, int output_dtype=0, "
        "bool scale_bias_last=True, bool quant_padding_float_type=True) -> Tensor"),
    bind<from_fused_8bit_as<fp32>>("fused_8bit_rowwise_to_float(Tensor input) -> Tensor"),
    bind<from_fused_8bit_as<fp16>>("fused_8bit_rowwise_to_half(Tensor input) -> Tensor"),
    bind<from_fused_8bit_as<bf16>>("fused_8bit_rowwise_to_bfloat16(Tensor input) -> Tensor"),
    bind<to_bfloat16>("float_to_bfloat16_quantized(Tensor input) -> Tensor"),
    bind<from_bfloat16>("bfloat16_quantized_to_float(Tensor input) -> Tensor"),
    bind<to_hfp8>("float_to_hfp8_quantized(Tensor input, int ebits, int exponent_bias, float "
                  "max_pos) -> Tensor"),
    bind<from_hfp8>(
        "hfp8_quantized_to_float(Tensor input, int ebits, int exponent_bias) -> Tensor"),
};

}  // namespace
}  // namespace opsmith::bindings
