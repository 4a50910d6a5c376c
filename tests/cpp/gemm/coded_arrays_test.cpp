// Layers whose input, residual or output is 8-bit codes, against the same layers on their values.

#include <algorithm>
#include <cmath>

#include "opsmith/conv.h"
#include "opsmith/elementwise.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(CodedLayers);

/// Floats, which have been rounded to codes if there is a quantization.
struct MaybeCoded {
  MaybeCoded(const Context& context, Random& random, const Dims& shape, bool coded)
      : floats(random.uniform(DType::float32, shape)), given(floats) {
    if (!coded) return;
    given = Array(random.pick({DType::uint8, DType::uint8, DType::int8}), shape);
    quantization = {0.01F, given.dtype() == DType::uint8 ? 120 : -9};
    convert(context, floats, {given, *quantization});
    convert(context, {given, *quantization}, floats);
  }

  Array floats, given;
  std::optional<Quantization> quantization;
};

TEST_P(CodedLayers, GiveWhatTheirValuesWould) {
  Random random(1);
  for (int trial = 0; trial < 60; ++trial) {
    const bool depthwise = trial % 3 == 0;
    const int64_t channels = random.integer(1, 40),
                  outputs = depthwise ? channels : random.integer(1, 70);
    const int64_t taps = random.pick({1, 3}), depth = taps * (depthwise ? 1 : channels);
    const Array codes(DType::int8, {outputs, depth}), scales(DType::float32, {outputs, 1});
    const ScaledMatrix weights{.codes = codes, .format = NumberFormat::int8, .scales = scales};
    quantize_filters(context_, random.uniform(DType::float32, {outputs, depth}, -0.3, 0.3), taps,
                     weights);
    const Array packed(DType::uint8, {packed_weights_bytes(GetParam(), weights)});
    pack_weights(context_, weights, packed);

    // They are sequences, which are convolved as images of height 1.
    const Convolution convolution{.window = {.size = {1, taps}},
                                  .groups = depthwise ? channels : 1};
    const Dims shape{2, 11, outputs};
    const MaybeCoded x(context_, random, {2, 10 + taps, channels}, !random.one_in(5));
    const MaybeCoded residual(context_, random, shape, random.one_in(2));
    const MaybeCoded out(context_, random, shape, !random.one_in(4));
    const Array bias = random.uniform(DType::float32, {outputs}), expected(DType::float32, shape);
    ConvolutionOptions options{.bias = bias,
                               .min = random.one_in(2) ? 0 : -INFINITY,
                               .activation = random.pick({Activation::none, Activation::silu})};
    const bool adds = random.one_in(2);
    if (adds) options.residual = residual.floats;
    convolve(context_, x.floats, packed, expected, convolution, options);
    if (adds) options.residual = residual.given;
    options.coded = {x.quantization, residual.quantization, out.quantization};
    convolve(context_, x.given, packed, out.given, convolution, options);

    for (int64_t i = 0; i < expected.elements(); ++i) {
      if (const auto& coded = out.quantization) {
        const double least = out.given.dtype() == DType::int8 ? -128 : 0;
        const double code = expected.get(i) / coded->scale + static_cast<double>(coded->zero_point);
        ASSERT_NEAR(out.given.get(i), std::clamp(code, least, least + 255), 0.51) << trial;
      } else {
        ASSERT_NEAR(out.given.get(i), expected.get(i), 1e-5) << trial;
      }
    }
  }
}

TEST_P(CodedLayers, PairsAtTheEdgeOfInt16AreExact) {
  for (const auto& [first, second] :
       {std::pair{127, 1}, {127, 2}, {-128, 0}, {-128, -1}, {-128, 127}}) {
    const Array codes(DType::int8, {1, 8}), x(DType::uint8, {7, 8}), out(DType::float32, {7, 1});
    for (int64_t k = 0; k < 8; ++k) codes.set(k, k % 2 == 0 ? first : second);
    const ConstScaledMatrix weights{codes, NumberFormat::int8};
    const Array packed(DType::uint8, {packed_weights_bytes(GetParam(), weights)});
    pack_weights(context_, weights, packed);
    linear(context_, {x, NumberFormat::uint8}, packed, out);
    EXPECT_EQ(out.get(6), 4 * 255 * (first + second));
  }
}

}  // namespace
}  // namespace opsmith::test
