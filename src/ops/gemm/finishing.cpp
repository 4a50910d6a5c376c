#include "ops/gemm/finishing.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "kernels/formats/kernels.h"
#include "ops/common/contiguous.h"

namespace opsmith::ops::gemm {
namespace {

void round_to_units_of_sums(const Check& check, const ConstView& bias, const PackedWeights& weights,
                            float input_scale, int32_t* rounded) {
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
}

void combine_scales(const Check& check, const PackedWeights& weights,
                    const StaticQuantization& quantization, std::span<float> scales) {
  const auto allowed = [](float scale) { return (scale >= 0x1p-32F) & (scale < 256); };
  std::copy_n(weights.column_scales(), weights.n, scales.begin());
  int all_allowed = 1;
  for (float& scale : scales) {
    scale = quantization.input_scale * scale / quantization.output_scale;
    all_allowed &= allowed(scale);
  }
  if (all_allowed != 0) return;
  const auto bad = std::ranges::find_if_not(scales, allowed);
  check.fail(
      "input_scale * weight scale / output_scale must be in [2^-32, 256), but is {} for output {}",
      *bad, bad - scales.begin());
}

/// The least and the greatest code of the output.
std::pair<int64_t, int64_t> code_bounds(const StaticQuantization& quantization, DType out) {
  const int64_t first_code = out == DType::int8 ? -128 : 0;
  return {std::max(quantization.min, first_code), std::min(quantization.max, first_code + 255)};
}

PlannedStep by_column(StepKind kind, const void* vector) {
  return {{kind}, StepOperand::by_column(Place::of(vector))};
}

}  // namespace

void check_exact_in_int32(const Check& check, const PackedWeights& weights) {
  check.that(weights.traits().is_integer() && weights.groups == 1 && !weights.has_offsets,
             "the weights must be integers with no offsets and at most a scale per row");
  check.that(!weights.sums_floats(), "a sum of {} products could overflow int32", weights.k);
}

Finishing::Finishing(const Check& check, const Context& context, int64_t outputs,
                     const LinearOptions& options, Lifetime lifetime, const PackedWeights* weights)
    : outputs_(outputs),
      activation_(options.activation),
      gated_(options.gated),
      min_(options.min),
      max_(options.max),
      coded_(options.coded) {
  check.bounds(options.min, options.max);
  check.that(activation_ <= Activation::tanh, "there is no activation number {}",
             static_cast<int>(activation_));
  check.that(!gated_ || outputs % 2 == 0, "a gated layer needs an even number of outputs, got {}",
             outputs);
  const auto floats = [&](std::string_view name, const ConstView& vector) {
    if (vector.present()) check.kernel_float(name, vector);
    return hold(check, context, name, vector, lifetime);
  };
  inner_bias_ = floats("inner_bias", options.inner_bias);
  column_scales_ = floats("column_scales", options.column_scales);
  if (options.bias.dtype() == DType::int32) {
    integer_bias_ =
        static_cast<const uint32_t*>(hold(check, context, "bias", options.bias, lifetime));
  } else {
    bias_ = floats("bias", options.bias);
  }
  if (!coded_.x && !coded_.residual && !coded_.out) return;
  check.that(weights != nullptr && weights->n == outputs && inner_bias_ == nullptr &&
                 column_scales_ == nullptr && !options.quantize_input,
             "coded arrays need packed weights, and exclude inner_bias, column_scales and "
             "quantize_input");
  prepare_codes(check, *weights);
}

void Finishing::prepare_codes(const Check& check, const PackedWeights& weights) {
  for (const auto& quantization : {coded_.x, coded_.residual, coded_.out}) {
    const float scale = quantization.value_or(Quantization{}).scale;
    check.that(scale > 0 && std::isnormal(scale), "a scale must be positive and normal, got {}",
               scale);
  }
  if (!coded_.x) return;
  check_exact_in_int32(check, weights);
  if (coded_.out && activation_ == Activation::none && !gated_) unit_ = coded_.out->scale;
  auto* scales = buffers_.emplace_back(4 * outputs_).data<float>();
  for (int64_t n = 0; n < outputs_; ++n)
    scales[n] = coded_.x->scale * weights.column_scales()[n] / unit_;
  column_scales_ = scales;
  if (bias_ == nullptr) return;

  // An integer bias costs nothing, because it joins the term for the input's zero point. But its
  // units must be finer than the output's, and yet large enough for it to fit.
  const auto* bias = static_cast<const float*>(bias_);
  const auto in_units = [&](int64_t n) {
    return bias[n] == 0 ? 0 : bias[n] / (double{coded_.x->scale} * weights.column_scales()[n]);
  };
  const double room = INT32_MAX - 255.0 * 255 * static_cast<double>(weights.k);
  const float step = coded_.out ? coded_.out->scale : 0;
  bool fits = true;
  for (int64_t n = 0; n < outputs_; ++n)
    fits = fits && std::abs(in_units(n)) <= room && std::abs(scales[n]) * unit_ < step;
  const Buffer& changed = buffers_.emplace_back(4 * outputs_);
  for (int64_t n = 0; n < outputs_; ++n) {
    if (fits)
      changed.data<int32_t>()[n] = static_cast<int32_t>(std::nearbyint(in_units(n)));
    else
      changed.data<float>()[n] = bias[n] / unit_;
  }
  bias_ = fits ? nullptr : changed.data();
  if (fits) integer_bias_ = changed.data<uint32_t>();
}

std::optional<int32_t> Finishing::input_zero_point() const {
  if (quantization_) return static_cast<int32_t>(quantization_->input_zero_point);
  if (coded_.x) return static_cast<int32_t>(coded_.x->zero_point);
  return {};
}

Finishing::Finishing(const Check& check, const Context& context, const PackedWeights& weights,
                     const ConstView& bias, const StaticQuantization& quantization)
    : outputs_(weights.n), quantization_(quantization) {
  check_exact_in_int32(check, weights);
  auto* scales = buffers_.emplace_back(4 * outputs_).data<float>();
  combine_scales(check, weights, quantization, {scales, static_cast<size_t>(outputs_)});
  column_scales_ = scales;
  if (!bias.present()) return;
  check.shape("bias", bias, {outputs_});
  check.has_address("bias", bias);
  if (bias.dtype() == DType::float32) {
    auto* rounded = buffers_.emplace_back(4 * outputs_).data<int32_t>();
    round_to_units_of_sums(check, bias, weights, quantization.input_scale, rounded);
    integer_bias_ = reinterpret_cast<const uint32_t*>(rounded);
  } else {
    check.dtype("bias", bias, DType::int32);
    integer_bias_ =
        static_cast<const uint32_t*>(hold(check, context, "bias", bias, Lifetime::kept));
  }
}

const void* Finishing::hold(const Check& check, const Context& context, std::string_view name,
                            const ConstView& vector, Lifetime lifetime) {
  if (!vector.present()) return nullptr;
  check.shape(name, vector, {outputs_});
  check.has_address(name, vector);
  const bool wide = size_of(vector.dtype()) == 4;
  if (wide && vector.contiguous() && lifetime == Lifetime::one_call) return vector.data();
  void* copy = buffers_.emplace_back(4 * outputs_).data();
  if (wide) {
    copy_elements(context, vector, {copy, vector.dtype(), {outputs_}});
  } else {
    format_kernels(context.isa())
        .convert(Contiguous(context, vector).data(), vector.dtype(), outputs_, copy,
                 DType::float32);
  }
  return copy;
}

void Finishing::check_types(const Check& check, DType x, const ConstView& out,
                            const ConstView& residual, bool integer_sums) const {
  if (!quantization_) {
    const auto check_kind = [&](std::string_view name, const ConstView& view, const auto& coded) {
      coded ? check.code(name, view.dtype(), "a zero point", coded->zero_point)
            : check.kernel_float(name, view);
    };
    if (coded_.x) check.code("x", x, "a zero point", coded_.x->zero_point);
    check_kind("out", out, coded_.out);
    if (residual.present()) check_kind("residual", residual, coded_.residual);
    check.that(
        integer_bias_ == nullptr || integer_sums,
        "bias must be float32, float16 or bfloat16, got int32, which only sums in int32 can take");
    return;
  }
  check.that(!residual.present(), "a layer from 8 bits to 8 bits takes no residual");
  check.code("x", x, "input_zero_point", quantization_->input_zero_point);
  check.code("out", out.dtype(), "output_zero_point", quantization_->output_zero_point);
  const auto [least, greatest] = code_bounds(*quantization_, out.dtype());
  check.that(least <= greatest, "no {} lies between min {} and max {}", out.dtype(),
             quantization_->min, quantization_->max);
}

void Finishing::append_steps(Planner& planner, SumsMeaning sums, const LayerArrays& arrays,
                             std::vector<PlannedStep>& steps) const {
  planner.keep(shared_from_this());
  steps.reserve(8);
  const uint32_t* integer_bias = integer_bias_;
  if (!sums.integer_terms.empty()) {
    auto& terms =
        planner.keep(std::make_shared<std::vector<uint32_t>>(std::move(sums.integer_terms)));
    for (size_t n = 0; integer_bias_ != nullptr && n < terms.size(); ++n)
      terms[n] += integer_bias_[n];
    integer_bias = terms.data();
  }
  const auto add_if_given = [&](StepKind kind, const void* vector) {
    if (vector != nullptr) steps.push_back(by_column(kind, vector));
  };
  add_if_given(StepKind::add_column_integers, integer_bias);
  if (quantization_) return append_requantization(arrays.out.dtype(), steps);

  if (sums.integers) steps.push_back({{StepKind::to_floats}});
  if (sums.left_scales) steps.push_back({{StepKind::scale_by_left}});
  if (!coded_.x) add_if_given(StepKind::scale_columns, sums.weight_scales);
  add_if_given(StepKind::add_columns, inner_bias_);
  if (arrays.row_scales.present())
    steps.push_back({{StepKind::scale_rows}, StepOperand::by_row(arrays.row_scales)});
  add_if_given(StepKind::scale_columns, column_scales_);
  add_if_given(StepKind::add_columns, bias_);
  if (gated_) steps.push_back({{StepKind::gate, activation_}});
  if (arrays.residual.present()) {
    const auto [scale, zero_point] = coded_.residual.value_or(Quantization{});
    steps.push_back({{.kind = coded_.residual ? StepKind::add_codes : StepKind::add_matrix,
                      .zero_point = static_cast<int32_t>(zero_point),
                      .factor = {scale / unit_, 0}},
                     StepOperand::matrix(arrays.residual)});
  }
  if (!gated_ && activation_ != Activation::none)
    steps.push_back({{StepKind::activate, activation_}});
  if (coded_.out) return append_rounding(*coded_.out, arrays.out.dtype(), steps);
  if (min_ != LinearOptions{}.min || max_ != LinearOptions{}.max)
    steps.push_back({{.kind = StepKind::clamp, .min = min_, .max = max_}});
  steps.push_back({{StepKind::store}});
}

void Finishing::append_rounding(Quantization quantization, DType out,
                                std::vector<PlannedStep>& steps) const {
  const float inverse = 1 / quantization.scale;
  if (unit_ != quantization.scale)
    steps.push_back({{.kind = StepKind::scale, .factor = {inverse, 0}}});
  const auto zero = static_cast<int32_t>(quantization.zero_point);
  const auto least = static_cast<float>((out == DType::int8 ? -128 : 0) - zero);
  steps.push_back({{.kind = StepKind::clamp,
                    .min = std::clamp(min_ * inverse, least, least + 255),
                    .max = std::clamp(max_ * inverse, least, least + 255)}});
  steps.push_back({{.kind = StepKind::round_to_codes, .zero_point = zero}});
}

void Finishing::append_requantization(DType out, std::vector<PlannedStep>& steps) const {
  const StaticQuantization& quantization = quantization_.value();
  const auto zero = static_cast<int32_t>(quantization.output_zero_point);
  const auto [least, greatest] = code_bounds(quantization, out);
  PlannedStep bounded{{.kind = StepKind::clamp,
                       .zero_point = zero,
                       .min = static_cast<float>(least - zero),
                       .max = static_cast<float>(greatest - zero)}};
  const PlannedStep scaling = by_column(StepKind::scale_columns, column_scales_);
  if (quantization.requantization == Requantization::rndnu) {
    bounded.step.kind = StepKind::requantize_ties_up;
    return steps.push_back({bounded.step, scaling.operand});
  }
  steps.insert(steps.end(), {{{StepKind::to_floats}},
                             scaling,
                             bounded,
                             {{.kind = StepKind::round_to_codes, .zero_point = zero}}});
}

}  // namespace opsmith::ops::gemm
