#include <vector>

#include "ops/common/contiguous.h"
#include "ops/conv/bands.h"
#include "ops/gemm/epilogues.h"
#include "opsmith/conv.h"

namespace opsmith {
namespace ops::conv {
namespace {

// Past this many taps, float32 could round a sum of 8-bit products.
constexpr int64_t most_exact_taps = (1 << 24) / (255 * 255);

/// Contiguous images as a matrix with a row for each pixel.
template <class Void>
BasicView<Void> pixels_of(const BasicView<Void>& images) {
  if (!images.present()) return images;
  return {images.data(),
          images.dtype(),
          {images.size(0) * images.size(1) * images.size(2), images.size(3)}};
}

void check_operands(const Check& check, const ConstView& x, const gemm::PackedWeights& weights,
                    const View& out, const Convolution& convolution) {
  check.rank("x", x, 4);
  const auto [height, width] = convolution.window.size;
  const Dims shape = checked_shape(check, x.shape(), weights.n, convolution);
  check.that(height * width * (x.size(3) / convolution.groups) == weights.k,
             "x has {} channels in {} groups, but a {} x {} filter has {} weights", x.size(3),
             convolution.groups, height, width, weights.k);
  check.shape("out", out, shape);
  check.writable("out", out);
}

void check_bytes(const Check& check, const gemm::PackedWeights& weights) {
  check.that(weights.coding == Coding::int8, "an 8-bit input needs int8 or uint8 weights, got {}",
             name_of(weights.format));
  gemm::check_exact_in_int32(check, weights);
}

void run(const Context& context, ConstView x, const int32_t* zero_points, const float* scales,
         const gemm::PackedWeights& weights, View out, const Convolution& convolution,
         const Epilogue& epilogue) {
  if (out.elements() == 0) return;
  const Window& window = convolution.window;
  const std::array<int64_t, 2> ones{1, 1};
  if (window.size == ones && window.stride == ones &&
      window.padding_before == std::array<int64_t, 2>{} && x.size(1) == out.size(1) &&
      x.size(2) == out.size(2)) {
    // As one long row, which tiles fill evenly. Images that have their own scales stay apart.
    const int64_t images = scales != nullptr ? x.size(0) : 1;
    const int64_t pixels = pixels_of(x).size(0) / images;
    x = {x.data(), x.dtype(), {images, 1, pixels, x.size(3)}};
    out = {out.data(), out.dtype(), {images, 1, pixels, out.size(3)}};
  }
  const bool depthwise = convolution.groups == x.size(3) && convolution.groups == weights.n &&
                         (zero_points == nullptr || weights.k <= most_exact_taps);
  const std::vector<Axis> column_phases = phases_of(convolution, 1, x.size(2), out.size(2));
  for (const Axis& rows : phases_of(convolution, 0, x.size(1), out.size(1))) {
    for (const Axis& columns : column_phases) {
      (depthwise ? convolve_depthwise : convolve_densely)(
          context, {x, zero_points, scales, weights, window.size[1], convolution.groups, rows,
                    columns, out, epilogue});
    }
  }
}

}  // namespace
}  // namespace ops::conv

void convolve(const Context& context, ConstView x, ConstView packed_weights, View out,
              const Convolution& convolution, const ConvolutionOptions& options) {
  const Check check("convolve");
  const ops::gemm::PackedWeights weights(check, context.isa(), packed_weights);
  ops::conv::check_operands(check, x, weights, out, convolution);
  check.kernel_float("x", x);
  if (options.bias.present()) check.kernel_float("bias", options.bias);
  if (options.residual.present()) check.shape("residual", options.residual, out.shape());
  if (options.quantize_input) ops::conv::check_bytes(check, weights);
  const Contiguous input(context, x), residual(context, options.residual);
  const ContiguousOutput output(out);
  const View pixels = ops::conv::pixels_of(output);
  ops::gemm::LinearEpilogue epilogue(
      check, context, pixels.shape(), pixels,
      {options.bias, ops::conv::pixels_of(residual), options.min, options.max},
      options.quantize_input);
  if (options.quantize_input) {
    const Dims flat{x.size(0), x.size(1) * x.size(2) * x.size(3)};
    const Buffer codes(x.elements());
    std::vector<float> scales(x.size(0));
    std::vector<int32_t> zero_points(x.size(0));
    quantize_rows_dynamically(context, {input.data(), x.dtype(), flat},
                              {codes.data<int8_t>(), flat}, scales, zero_points);
    epilogue.column_scales = weights.column_scales();
    ops::conv::run(context, {codes.data<int8_t>(), x.shape()}, zero_points.data(), scales.data(),
                   weights, output, convolution, epilogue);
  } else {
    ops::conv::run(context, input, nullptr, nullptr, weights, output, convolution, epilogue);
  }
  output.commit(context);
}

void convolve_static(const Context& context, ConstView x, ConstView packed_weights, ConstView bias,
                     View out, const Convolution& convolution,
                     const StaticQuantization& quantization) {
  const Check check("convolve_static");
  const ops::gemm::PackedWeights weights(check, context.isa(), packed_weights);
  ops::conv::check_operands(check, x, weights, out, convolution);
  ops::conv::check_bytes(check, weights);
  const ContiguousOutput output(out);
  const ops::gemm::StaticEpilogue epilogue(check, context, x.dtype(), weights, bias,
                                           ops::conv::pixels_of(output), quantization);
  const auto zero_point = static_cast<int32_t>(quantization.input_zero_point);
  ops::conv::run(context, Contiguous(context, x), &zero_point, nullptr, weights, output,
                 convolution, epilogue);
  output.commit(context);
}

}  // namespace opsmith
