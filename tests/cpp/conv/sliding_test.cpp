// 3 x 3 depthwise filters, which have kernels of their own, beside a plain loop.

#include <algorithm>
#include <cmath>

#include "conv/windows.h"
#include "gemm/stored.h"
#include "opsmith/conv.h"
#include "support/images.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(SlidingWindows);

Convolution three_by_three(Random& random, int64_t channels) {
  const int64_t stride = random.integer(1, 2);
  const auto padding = [&] { return random.pick<int64_t>({0, 1, 1, 2, 4}); };
  return {{.size = {3, 3},
           .stride = {stride, stride},
           .padding_before = {padding(), padding()},
           .padding_after = {padding(), padding()}},
          channels};
}

/// The sums of each output, given the numbers that the inputs and the weights stand for.
std::vector<double> window_sums(const Dims& image, const std::vector<double>& inputs,
                                const std::vector<double>& weights,
                                const Convolution& convolution) {
  const int64_t channels = image[3];
  const Dims shape = convolution_shape(image, channels, convolution);
  std::vector<double> sums(shape.product());
  for_each_tap(image, shape, convolution.window, false, [&](int64_t to, int64_t from, int64_t tap) {
    for (int64_t c = 0; c < channels; ++c)
      sums[to * channels + c] += inputs[from * channels + c] * weights[c * 9 + tap];
  });
  return sums;
}

TEST_P(SlidingWindows, MatchAPlainLoopWithEveryEpilogueOnAnyThreads) {
  Random random(1);
  for (int trial = 0; trial < 60; ++trial) {
    SCOPED_TRACE(trial);
    // The first has enough work for several workers, who must divide its channels.
    const int64_t channels = trial == 0 ? 1500 : random.pick<int64_t>({1, 5, 16, 37, 70});
    const Dims image{trial == 0 ? 1 : random.integer(1, 2), trial == 0 ? 3 : random.integer(3, 8),
                     trial == 0 ? 50 : random.integer(3, 9), channels};
    const Convolution convolution = three_by_three(random, channels);
    const Dims shape = convolution_shape(image, channels, convolution);
    const Reals x(random, random.pick({DType::float32, DType::uint8, DType::int8}), image);
    const Array codes = random.uniform(DType::int8, {channels, 9}, -128, 127);
    const Array scales = random.uniform(DType::float32, {channels, 1}, 0.001, 0.003);
    const Array packed =
        packed_of(context_, {.codes = codes, .format = NumberFormat::int8, .scales = scales});
    const Reals out(random, x.coded && !random.one_in(4) ? x.array.dtype() : DType::float32, shape);
    const Array bias = random.uniform(DType::float32, {channels});
    const Array residual = random.uniform(DType::float32, shape);
    ConvolutionOptions options{.min = random.one_in(2) ? 0 : -INFINITY};
    if (!random.one_in(4)) options.bias = bias;
    if (random.one_in(5)) options.residual = residual;
    if (random.one_in(5)) options.activation = Activation::tanh;
    if (x.coded) options.coded.x = x.quantization;
    if (out.coded) options.coded.out = out.quantization;
    const Array again(out.array.dtype(), shape);
    convolve(SerialContext(GetParam()), x.array, packed, out.array, convolution, options);
    convolve(BackwardsContext(5, GetParam()), x.array, packed, again, convolution, options);
    ASSERT_TRUE(again.same_bits(out.array));

    std::vector<double> inputs = x.array.values(), weights = codes.values();
    for (double& value : inputs)
      value = (value - static_cast<double>(x.quantization.zero_point)) * x.quantization.scale;
    for (int64_t i = 0; i < 9 * channels; ++i) weights[i] *= scales.get(i / 9);
    const std::vector<double> sums = window_sums(image, inputs, weights, convolution);
    for (int64_t i = 0; i < shape.product(); ++i) {
      double exact = sums[i] + (options.bias.present() ? bias.get(i % channels) : 0) +
                     (options.residual.present() ? residual.get(i) : 0);
      if (options.activation == Activation::tanh) exact = std::tanh(exact);
      // Codes take their bias in whole units of the sums.
      const double slack = x.coded ? x.quantization.scale * scales.get(i % channels) : 0;
      ASSERT_TRUE(out.holds(i, std::max<double>(exact, options.min), 1e-5 + slack));
    }
  }
}

}  // namespace
}  // namespace opsmith::test
