#include <memory>
#include <utility>

#include "ops/common/planned_copies.h"
#include "ops/conv/depthwise.h"
#include "ops/conv/quantize_images.h"
#include "ops/conv/windows.h"
#include "ops/conv/winograd.h"
#include "ops/gemm/packed_product.h"
#include "opsmith/conv.h"

namespace opsmith {
namespace ops::conv {

/// A convolution, prepared.
struct Layer {
  Layer(const Check& check, const Context& context, const ConstView& packed,
        const Convolution& settings, const ConvolutionOptions& options, gemm::Lifetime lifetime)
      : weights(check, context.isa(), packed),
        convolution(settings),
        integers(options.quantize_input || options.coded.x),
        may_use_winograd(options.winograd && weights.suits_winograd) {
    if (options.bias.present()) check.kernel_float("bias", options.bias);
    prepare_weights(check);
    finishing = std::make_shared<gemm::Finishing>(check, context, weights.n,
                                                  LinearOptions{.bias = options.bias,
                                                                .min = options.min,
                                                                .max = options.max,
                                                                .activation = options.activation,
                                                                .coded = options.coded},
                                                  lifetime, &weights);
  }

  Layer(const Check& check, const Context& context, const ConstView& packed, const ConstView& bias,
        const Convolution& settings, const StaticQuantization& quantization)
      : weights(check, context.isa(), packed), convolution(settings), integers(true) {
    prepare_weights(check);
    finishing = std::make_shared<gemm::Finishing>(check, context, weights, bias, quantization);
  }

  gemm::PackedWeights weights;
  Convolution convolution;
  bool integers;
  bool may_use_winograd = false;
  std::shared_ptr<const DepthwiseFilter> depthwise;
  std::shared_ptr<const gemm::Finishing> finishing;

 private:
  void prepare_weights(const Check& check) {
    check_window(check, convolution.window);
    if (integers) {
      check.that(weights.traits().is_integer() && weights.traits().bits == 8,
                 "an 8-bit input needs int8 or uint8 weights, got {}", name_of(weights.format));
      gemm::check_exact_in_int32(check, weights);
    }
    // A group with several outputs reads a copy of its channel for each. With as many as fill a
    // vector, it is better off as a product.
    const int64_t groups = convolution.groups;
    if ((groups == weights.n || (groups > 1 && weights.n / groups < 8)) &&
        convolution.window.size[0] * convolution.window.size[1] == weights.k)
      depthwise = std::make_shared<DepthwiseFilter>(weights, convolution, integers);
  }
};

namespace {

void check_operands(const Check& check, const Layer& layer, const ConstView& x,
                    const ConstView& out, const ConstView& residual) {
  check.rank("x", x, 4);
  const auto [height, width] = layer.convolution.window.size;
  const int64_t groups = layer.convolution.groups;
  const Dims shape = checked_shape(check, x.shape(), layer.weights.n, layer.convolution);
  check.that(height * width * (x.size(3) / groups) == layer.weights.k,
             "x has {} channels in {} groups, but a {} x {} filter has {} weights", x.size(3),
             groups, height, width, layer.weights.k);
  check.shape("out", out, shape);
  check.writable("out", out);
  if (!layer.finishing->input_zero_point()) check.kernel_float("x", x);
  if (residual.present()) check.shape("residual", residual, shape);
  layer.finishing->check_types(check, x.dtype(), out, residual, layer.integers);
}

/// A sequence as an image of height 1.
ConstView as_image(const ConstView& view) {
  if (view.rank() != 3) return view;
  return {view.data(),
          view.dtype(),
          {view.size(0), 1, view.size(1), view.size(2)},
          {view.stride(0), view.size(1) * view.stride(1), view.stride(1), view.stride(2)}};
}

void add_convolution(Planner& planner, const Layer& layer, const ConstView& given,
                     const ConstView& out, const ConstView& residual) {
  if (given.rank() == 3 && out.rank() == 3)
    return add_convolution(planner, layer, as_image(given), as_image(out), as_image(residual));
  check_operands(planner.check(), layer, given, out, residual);
  if (out.elements() == 0) return;
  Array x = contiguous_input(planner, planner.input(given));
  const Array addend = contiguous_input(planner, planner.input(residual));
  const PlannedOutput output(planner, planner.output(out));
  const Dims pixels{out.elements() / out.size(3), out.size(3)};
  const gemm::LayerArrays arrays{reshaped(output, pixels), reshaped(addend, pixels)};

  gemm::CodeMeaning meaning;
  if (const auto zero_point = layer.finishing->input_zero_point()) {
    meaning.zero_point = *zero_point;
  } else if (layer.integers) {
    const QuantizedImages quantized = add_quantization(planner, x);
    x = quantized.codes;
    meaning = quantized.meaning;
  }
  const Convolution& convolution = layer.convolution;
  const auto add_as_product = [&] {
    Windows windows = windows_of(planner.isa(), x, meaning, out.shape(), convolution);
    gemm::add_packed_product(planner,
                             {.weights = layer.weights,
                              .source = std::move(windows.source),
                              .integers = layer.integers,
                              .meaning = meaning,
                              .rows = pixels[0],
                              .columns = pixels[1] / convolution.groups,
                              .groups = convolution.groups,
                              .parts = std::move(windows.parts)},
                             *layer.finishing, arrays);
  };
  if (layer.depthwise) {
    add_depthwise(
        planner,
        {repeat_channels(planner, x, out.size(3) / x.size(3)), meaning,
         layer.integers ? layer.weights.column_scales() : nullptr, out.shape(), convolution},
        layer.depthwise, *layer.finishing, arrays);
  } else if (layer.may_use_winograd && winograd_pays(x, out.shape(), convolution)) {
    add_winograd(planner, {x, layer.weights, out.shape(), convolution.window}, *layer.finishing,
                 arrays, add_as_product);
  } else {
    add_as_product();
  }
  output.commit(planner);
}

}  // namespace
}  // namespace ops::conv

void convolve(const Context& context, ConstView x, ConstView packed_weights, View out,
              const Convolution& convolution, const ConvolutionOptions& options) {
  Planner planner(context, "convolve");
  const ops::conv::Layer layer(planner.check(), context, packed_weights, convolution, options,
                               ops::gemm::Lifetime::one_call);
  ops::conv::add_convolution(planner, layer, x, out, options.residual);
  planner.run_once();
}

void convolve_static(const Context& context, ConstView x, ConstView packed_weights, ConstView bias,
                     View out, const Convolution& convolution,
                     const StaticQuantization& quantization) {
  Planner planner(context, "convolve_static");
  const ops::conv::Layer layer(planner.check(), context, packed_weights, bias, convolution,
                               quantization);
  ops::conv::add_convolution(planner, layer, x, out, {});
  planner.run_once();
}

PreparedConvolution::PreparedConvolution(const Context& context, ConstView packed_weights,
                                         const Convolution& convolution,
                                         const ConvolutionOptions& options) {
  const Check check("convolve");
  check.that(!options.residual.present(),
             "a residual changes from run to run, so it is given to plan");
  layer_ = std::make_shared<ops::conv::Layer>(check, context, packed_weights, convolution, options,
                                              ops::gemm::Lifetime::kept);
}

PreparedConvolution::PreparedConvolution(const Context& context, ConstView packed_weights,
                                         ConstView bias, const Convolution& convolution,
                                         const StaticQuantization& quantization)
    : layer_(std::make_shared<ops::conv::Layer>(Check("convolve_static"), context, packed_weights,
                                                bias, convolution, quantization)) {}

Plan PreparedConvolution::plan(const Context& context, ConstView x, ConstView out,
                               ConstView residual) const {
  Planner planner(context, layer_->finishing->quantization() ? "convolve_static" : "convolve");
  layer_->weights.check_level(planner.check(), context.isa());
  ops::conv::add_convolution(planner, *layer_, x, out, residual);
  return planner.plan();
}

}  // namespace opsmith
