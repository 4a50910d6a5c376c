// The layers of MobileNetV3-Small through the C++ API alone. test_mobilenet.py builds the same
// network in PyTorch, and checks that mobilenet_probabilities.inc is its output.

#include <cmath>

#include "opsmith/conv.h"
#include "opsmith/elementwise.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(MobileNet);

class Network {
 public:
  explicit Network(const Context& context) : context_(context) {}

  Array drawn(const Dims& shape, double bound) {
    Array values(DType::float32, shape);
    for (int64_t i = 0; i < values.elements(); ++i) {
      const uint32_t hash = ++count_ * 2654435761U;
      values.as<float>()[i] =
          static_cast<float>(bound * ((hash ^ hash >> 15) * 2246822519U / 0x1p31 - 1));
    }
    return values;
  }

  Array conv(const Array& x, int64_t outputs, int64_t size = 1, int64_t stride = 1,
             int64_t groups = 1, const ConstView& residual = {}) {
    const int64_t k = size * size * x.size(3) / groups;
    const Array weights = drawn({outputs, k}, 2 / std::sqrt(k)), bias = drawn({outputs}, 0.5);
    const ConstScaledMatrix matrix{weights, NumberFormat::float32};
    const Array packed(DType::uint8, {packed_weights_bytes(context_.isa(), matrix)});
    pack_weights(context_, matrix, packed);
    const Convolution convolution{
        {{size, size}, {stride, stride}, {1, 1}, {size / 2, size / 2}, {size / 2, size / 2}},
        groups};
    Array out(DType::float32, convolution_shape(x.shape(), outputs, convolution));
    convolve(context_, x, packed, out, convolution, {bias, residual});
    return out;
  }

  Array apply(Unary function, Array x) const {
    unary(context_, function, x, x);
    return x;
  }

  Array average(const Array& x) const {
    Array out(DType::float32, {1, 1, 1, x.size(3)});
    reduce(context_, Reduction::mean, x, out);
    return out;
  }

  Array block(const Array& x, int64_t size, int64_t wide, int64_t outputs, int64_t stride,
              bool gated, Unary activation) {
    Array y = wide == x.size(3) ? x : apply(activation, conv(x, wide));
    y = apply(activation, conv(y, wide, size, stride, wide));
    if (gated) {
      const Array gate = conv(apply(Unary::relu, conv(average(y), wide / 4)), wide);
      binary(context_, Binary::mul, y, apply(Unary::hardsigmoid, gate), y);
    }
    return conv(y, outputs, 1, 1, 1, stride == 1 && outputs == x.size(3) ? x : Array());
  }

 private:
  const Context& context_;
  uint32_t count_ = 0;
};

TEST_P(MobileNet, GivesPyTorchsProbabilities) {
  using enum Unary;
  Network net(context_);
  Array x = net.apply(hardswish, net.conv(net.drawn({1, 64, 64, 3}, 20), 16, 3, 2));
  x = net.block(x, 3, 16, 16, 2, true, relu);
  x = net.block(x, 3, 72, 24, 2, false, relu);
  x = net.block(x, 3, 88, 24, 1, false, relu);
  x = net.block(x, 5, 96, 40, 2, true, hardswish);
  x = net.block(x, 5, 240, 40, 1, true, hardswish);
  x = net.block(x, 5, 120, 48, 1, true, hardswish);
  x = net.block(x, 5, 288, 96, 2, true, hardswish);
  x = net.average(net.apply(hardswish, net.conv(x, 576)));
  x = net.conv(net.apply(hardswish, net.conv(x, 256)), 10);
  softmax(context_, x, x);
  const double expected[] = {
#include "mobilenet_probabilities.inc"
  };
  for (int64_t i = 0; i < 10; ++i) EXPECT_NEAR(x.get(i), expected[i], 2e-7);
}

}  // namespace
}  // namespace opsmith::test
