// Convolution, pooling and resizing.

#include <cstdlib>
#include <tuple>

#include "kept_plans.h"
#include "options.h"
#include "registry.h"

namespace opsmith::bindings {
namespace {

Convolution convolution_of(const Check& check, const Ints& window, int64_t groups,
                           const std::optional<Ints>& output_padding) {
  Convolution convolution{window_of(check, window), groups, output_padding.has_value()};
  if (output_padding) {
    check.that(output_padding->size() == 2, "output_padding must have 2 entries, got {}",
               output_padding->size());
    convolution.output_padding = {(*output_padding)[0], (*output_padding)[1]};
  }
  return convolution;
}

View output_of(const Tensor& image) { return permuted(mutable_view_of(image), {0, 2, 3, 1}); }

bool winograd_is_allowed() {
  static const bool allowed = [] {
    const char* given = std::getenv("OPSMITH_WINOGRAD");
    return choose<bool>(Check("convolve"), "OPSMITH_WINOGRAD",
                        given == nullptr || *given == '\0' ? "1" : given,
                        {{"0", false}, {"1", true}});
  }();
  return allowed;
}

Tensor convolved(const Tensor& x, const Tensor& packed, const OptionalTensor& bias,
                 int64_t out_channels, const Ints& window, int64_t groups,
                 const std::optional<Ints>& output_padding, bool quantize_input,
                 const OptionalTensor& residual, std::optional<double> min,
                 std::optional<double> max, const OptionalName& activation,
                 const OptionalTensor& plans) {
  const Check check("convolve");
  const ConstView image = image_of(check, "x", view_of(x));
  const Convolution convolution = convolution_of(check, window, groups, output_padding);
  Tensor out = new_image(convolution_shape(image.shape(), out_channels, convolution), x,
                         is_channels_last(image));
  const Clamp clamp = clamp_of(min, max);
  ConvolutionOptions options{.bias = view_of(bias),
                             .min = clamp.min,
                             .max = clamp.max,
                             .quantize_input = quantize_input,
                             .activation = activation_named(activation),
                             .winograd = winograd_is_allowed()};
  const LayerArguments arguments{
      view_of(packed),
      options.bias,
      PlanKey(convolution, options.min, options.max, quantize_input, options.activation),
      image,
      output_of(out),
      image_of(check, "residual", view_of(residual))};
  const auto prepare = [&] {
    return PreparedConvolution(torch_context(), arguments.packed, convolution, options);
  };
  if (run_kept_plan(plans, arguments, prepare)) return out;
  options.residual = arguments.residual;
  convolve(torch_context(), image, arguments.packed, arguments.out, convolution, options);
  return out;
}

Tensor convolved_static(const Tensor& x, const Tensor& packed, const OptionalTensor& bias,
                        int64_t out_channels, const Ints& window, int64_t groups,
                        const std::optional<Ints>& output_padding, double input_scale,
                        int64_t input_zero_point, double output_scale, int64_t output_zero_point,
                        int64_t min, int64_t max, bool ties_up, const OptionalTensor& plans) {
  const Check check("convolve_static");
  const ConstView image = image_of(check, "x", view_of(x));
  const Convolution convolution = convolution_of(check, window, groups, output_padding);
  Tensor out = new_image(convolution_shape(image.shape(), out_channels, convolution), x, true);
  const StaticQuantization quantization{static_cast<float>(input_scale),
                                        input_zero_point,
                                        static_cast<float>(output_scale),
                                        output_zero_point,
                                        min,
                                        max,
                                        ties_up ? Requantization::rndnu : Requantization::fp32};
  const LayerArguments arguments{
      view_of(packed), view_of(bias),  PlanKey(convolution, quantization),
      image,           output_of(out), {}};
  const auto prepare = [&] {
    return PreparedConvolution(torch_context(), arguments.packed, arguments.bias, convolution,
                               quantization);
  };
  if (!run_kept_plan(plans, arguments, prepare))
    convolve_static(torch_context(), image, arguments.packed, arguments.bias, arguments.out,
                    convolution, quantization);
  return out;
}

Tensor convolved_sparse(const Tensor& x, const Tensor& offsets, const Tensor& channels,
                        const Tensor& values, const OptionalTensor& bias, std::optional<double> min,
                        std::optional<double> max) {
  const Check check("convolve_sparse");
  const ConstView image = image_of(check, "x", view_of(x));
  Dims shape = image.shape();
  shape[3] = std::max<int64_t>(offsets.numel() - 1, 0);
  Tensor out = new_image(shape, x, is_channels_last(image));
  const Clamp clamp = clamp_of(min, max);
  convolve_sparse(torch_context(), image, {view_of(offsets), view_of(channels), view_of(values)},
                  output_of(out), {.bias = view_of(bias), .min = clamp.min, .max = clamp.max});
  return out;
}

/// An image, and a new one with the same batch, channels and layout.
struct Resampling {
  Resampling(const Check& check, const Tensor& x, const OptionalFloats& quantization,
             const auto& shape_of) {
    const Quantizations scales(check, quantization, 2);
    from = {image_of(check, "x", view_of(x)), scales[0]};
    result = new_image(shape_of(from.shape()), x, is_channels_last(from));
    to = {output_of(*result), scales[1]};
  }

  ConstScaledView from;
  ScaledView to;
  OptionalTensor result;
};

auto pooled_by(const PoolOptions& options) {
  return [&](const Dims& shape) { return pooling_shape(shape, options); };
}

auto resized_to(const Check& check, int64_t height, int64_t width) {
  check.that(height >= 0 && width >= 0, "an image cannot have {} x {} pixels", height, width);
  return [=](const Dims& shape) { return Dims{shape[0], height, width, shape[3]}; };
}

Tensor max_pooled(const Tensor& x, const Ints& window, bool ceil_mode,
                  const OptionalFloats& quantization) {
  const Check check("max_pool");
  const PoolOptions options{window_of(check, window), ceil_mode};
  const Resampling call(check, x, quantization, pooled_by(options));
  max_pool(torch_context(), call.from, call.to, options);
  return *call.result;
}

std::tuple<Tensor, Tensor> argmax_pooled(const Tensor& x, const Ints& window, bool ceil_mode) {
  const Check check("argmax_pool");
  const PoolOptions options{window_of(check, window), ceil_mode};
  const Resampling call(check, x, {}, pooled_by(options));
  Tensor indices = new_image(call.to.shape(), x, is_channels_last(call.from), ScalarType::Int);
  argmax_pool(torch_context(), call.from, call.to, output_of(indices), options);
  return {*call.result, indices};
}

Tensor average_pooled(const Tensor& x, const Ints& window, bool ceil_mode, bool count_padding,
                      const OptionalFloats& quantization) {
  const Check check("average_pool");
  const PoolOptions options{window_of(check, window), ceil_mode, count_padding};
  const Resampling call(check, x, quantization, pooled_by(options));
  average_pool(torch_context(), call.from, call.to, options);
  return *call.result;
}

Tensor resized(const Tensor& x, int64_t height, int64_t width, bool align_corners,
               const OptionalFloats& quantization) {
  const Check check("resize_bilinear");
  const Resampling call(check, x, quantization, resized_to(check, height, width));
  resize_bilinear(torch_context(), call.from, call.to, align_corners);
  return *call.result;
}

Tensor unpooled(const Tensor& x, const Tensor& indices, int64_t height, int64_t width) {
  const Check check("unpool");
  const Resampling call(check, x, {}, resized_to(check, height, width));
  unpool(torch_context(), call.from, image_of(check, "indices", view_of(indices)), call.to);
  return *call.result;
}

const Family conv_family{
    bind<convolved>(
        "convolve(Tensor x, Tensor packed, Tensor? bias, int out_channels, int[] window, int "
        "groups=1, int[]? output_padding=None, bool quantize_input=False, Tensor? residual=None, "
        "float? min=None, float? max=None, str? activation=None, Tensor? plans=None) -> Tensor"),
    bind<convolved_static>(
        "convolve_static(Tensor x, Tensor packed, Tensor? bias, int out_channels, int[] window, "
        "int groups, int[]? output_padding, float input_scale, int input_zero_point, float "
        "output_scale, int output_zero_point, int min=-128, int max=255, bool ties_up=False, "
        "Tensor? plans=None) -> Tensor"),
    bind<convolved_sparse>(
        "convolve_sparse(Tensor x, Tensor offsets, Tensor channels, Tensor values, "
        "Tensor? bias=None, float? min=None, float? max=None) -> Tensor"),
    bind<max_pooled>("max_pool(Tensor x, int[] window, bool ceil_mode=False, float[]? "
                     "quantization=None) -> Tensor"),
    bind<argmax_pooled>(
        "argmax_pool(Tensor x, int[] window, bool ceil_mode=False) -> (Tensor, Tensor)"),
    bind<average_pooled>(
        "average_pool(Tensor x, int[] window, bool ceil_mode=False, bool count_padding=True, "
        "float[]? quantization=None) -> Tensor"),
    bind<resized>(
        "resize_bilinear(Tensor x, SymInt height, SymInt width, bool align_corners=False, "
        "float[]? quantization=None) -> Tensor"),
    bind<unpooled>("unpool(Tensor x, Tensor indices, SymInt height, SymInt width) -> Tensor"),
};

}  // namespace
}  // namespace opsmith::bindings
