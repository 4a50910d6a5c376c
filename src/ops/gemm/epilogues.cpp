#include "ops/gemm/epilogues.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/formats/scaled_matrix.h"

namespace opsmith::ops::gemm {
namespace {

std::vector<int32_t> in_units_of_sums(const Check& check, const ConstView& bias,
                                      const PackedWeights& weights, float input_scale) {
  std::vector<int32_t> rounded(weights.n);
  const float* values = bias.as<float>();
  const float* scales = weights.column_scales();
  const auto exact = [&, step = bias.stride(0)](int64_t n) {
    return values[n * step] / (double{input_scale} * scales[n]);
  };
  const auto fits = [](double value) { return std::abs(value) <= INT32_MAX; };
  // With no call or exit in it, this loop is vectorised. The shift leaves the integer in the low
  // bits.
  int64_t misfits = 0;
  for (int64_t n = 0, count = weights.n; n < count; ++n) {
    misfits += fits(exact(n)) ? 0 : 1;
    rounded[n] = static_cast<int32_t>(std::bit_cast<uint64_t>(exact(n) + 0x1.8p52));
  }
  for (int64_t n = 0; misfits > 0 && n < weights.n; ++n)
    check.that(fits(exact(n)), "bias[{}] is {} in the sums' units, which overflows int32", n,
               exact(n));
  return rounded;
}

}  // namespace

LinearEpilogue::LinearEpilogue(const Check& check, const Context& context, const Dims& shape,
                               const View& output, const LinearOptions& options, bool integer_sums)
    : Epilogue{.sums = integer_sums ? DType::int32 : DType::float32,
               .min = options.min,
               .max = options.max} {
  check.shape("out", output, shape);
  check.kernel_float("out", output);
  check.contiguous_rows("out", output);
  check.writable("out", output);
  out = rows_of(output);
  check.bounds(options.min, options.max);
  if (options.residual.present()) {
    check.shape("residual", options.residual, shape);
    check.kernel_float("residual", options.residual);
    residual_ = Contiguous(context, options.residual, 1);
    addend = rows_of(residual_);
    beta[0] = 1;
  }
  const auto floats = [&](std::string_view name, const ConstView& view, int64_t size) {
    return view.present() ? vectors_.emplace_back(check, context, name, view, size).data()
                          : nullptr;
  };
  inner_bias = floats("inner_bias", options.inner_bias, shape[1]);
  outer_row_scales = floats("row_scales", options.row_scales, shape[0]);
  outer_column_scales = floats("column_scales", options.column_scales, shape[1]);
  if (integer_sums && options.bias.dtype() == DType::int32) {
    check.shape("bias", options.bias, {shape[1]});
    integer_bias_ = Contiguous(context, options.bias);
    integer_bias = integer_bias_.as<int32_t>();
  } else {
    bias = floats("bias", options.bias, shape[1]);
  }
}

void check_exact_in_int32(const Check& check, const PackedWeights& weights) {
  check.that(is_integer_format(weights.format) && weights.groups == 1 && !weights.has_offsets,
             "the weights must be integers with no offsets and at most a scale per row");
  check.that(!weights.sums_floats(), "a sum of {} products could overflow int32", weights.k);
}

StaticEpilogue::StaticEpilogue(const Check& check, const Context& context, DType input,
                               const PackedWeights& weights, const ConstView& given_bias,
                               const View& output, const StaticQuantization& quantization)
    : Epilogue{.sums = DType::int32,
               .requantization = quantization.requantization,
               .output_zero_point = static_cast<int32_t>(quantization.output_zero_point)} {
  check_exact_in_int32(check, weights);
  check.code("x", input, "input_zero_point", quantization.input_zero_point);
  check.code("out", output.dtype(), "output_zero_point", quantization.output_zero_point);
  check.contiguous_rows("out", output);
  check.writable("out", output);
  out = rows_of(output);
  const int64_t first_code = output.dtype() == DType::int8 ? -128 : 0;
  min = static_cast<float>(std::max(quantization.min, first_code));
  max = static_cast<float>(std::min(quantization.max, first_code + 255));
  check.that(min <= max, "no {} lies between min {} and max {}", output.dtype(), quantization.min,
             quantization.max);

  const auto allowed = [](float scale) { return (scale >= 0x1p-32F) & (scale < 256); };
  scales_.assign(weights.column_scales(), weights.column_scales() + weights.n);
  int all_allowed = 1;
  for (float& scale : scales_) {
    scale = quantization.input_scale * scale / quantization.output_scale;
    all_allowed &= allowed(scale);
  }
  if (all_allowed == 0) {
    const auto bad = std::ranges::find_if_not(scales_, allowed);
    check.fail(
        "input_scale * weight scale / output_scale must be in [2^-32, 256), but is {} for output "
        "{}",
        *bad, bad - scales_.begin());
  }
  column_scales = scales_.data();

  if (!given_bias.present()) return;
  check.shape("bias", given_bias, {weights.n});
  if (given_bias.dtype() == DType::float32) {
    rounded_bias_ = in_units_of_sums(check, given_bias, weights, quantization.input_scale);
    integer_bias = rounded_bias_.data();
  } else {
    check.dtype("bias", given_bias, DType::int32);
    integer_bias_ = Contiguous(context, given_bias);
    integer_bias = integer_bias_.as<int32_t>();
  }
}

}  // namespace opsmith::ops::gemm
