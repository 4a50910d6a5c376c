#include "opsmith/conv.h"

#include "conv/windows.h"
#include "gemm/stored.h"
#include "sizes/sizes.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(ConvolutionSizes);

Window square_window(int64_t side, int64_t stride, int64_t padding) {
  return {{side, side}, {stride, stride}, {1, 1}, {padding, padding}, {padding, padding}};
}

/// Convolves images of two rows and each of `widths`. `inputs` and `outputs` are those of a group.
void check_convolution(const Context& context, DType dtype, const Convolution& convolution,
                       int64_t inputs, int64_t outputs, const std::set<int64_t>& widths) {
  Random random(inputs + outputs);
  const int64_t groups = convolution.groups, n = groups * outputs;
  const int64_t k = convolution.window.size[0] * convolution.window.size[1] * inputs;
  const Array weights = whole_numbers(random, dtype, {n, k}, 2);
  const Array packed = packed_of(context, {weights, parse_number_format(name_of(dtype))});
  const auto filters = weights.values();
  const Array pixels = whole_numbers(random, dtype, {2 * *widths.rbegin(), groups * inputs}, 2);
  const auto values = pixels.values();
  const auto shape_for = [&](int64_t width) {
    return convolution_shape({1, 2, width, groups * inputs}, n, convolution);
  };
  Outputs out(dtype == DType::int8 ? dtype : DType::float32, shape_for(*widths.rbegin()).product());
  for (const int64_t width : widths) {
    const ConstView x(last_rows(pixels, 2 * width).data(), dtype, {1, 2, width, groups * inputs});
    const double* image = values.data() + (pixels.elements() - x.elements());
    const View y = out.next(shape_for(width));
    dtype == DType::int8 ? convolve_static(context, x, packed, {}, y, convolution, {})
                         : convolve(context, x, packed, y, convolution);
    std::vector<double> sums(y.elements());
    for_each_tap(x.shape(), y.shape(), convolution.window, convolution.transposed,
                 [&](int64_t to, int64_t from, int64_t tap) {
                   for (int64_t o = 0; o < n; ++o) {
                     const double* pixel = image + (from * groups + o / outputs) * inputs;
                     for (int64_t c = 0; c < inputs; ++c)
                       sums[to * n + o] += pixel[c] * filters[o * k + tap * inputs + c];
                   }
                 });
    for (double& sum : sums) sum = dtype == DType::int8 ? std::clamp(sum, -128.0, 127.0) : sum;
    ASSERT_TRUE(out.holds(sums)) << name_of(dtype) << ", " << groups << " groups of " << inputs
                                 << " to " << outputs << ", k " << k << ", width " << width;
  }
}

// Tiles have two, four or six pixels and up to a panel of outputs, and a group may end in a vector.
TEST_P(ConvolutionSizes, Dense) {
  const SerialContext context(GetParam());
  const int64_t panel = float_kernels(GetParam()).float32.columns;
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::int8}) {
    for (const Convolution& convolution :
         {Convolution{}, Convolution{square_window(3, 1, 1)},
          Convolution{square_window(3, 2, 1), 2}, Convolution{square_window(2, 2, 0), 1, true}}) {
      for (const int64_t outputs : sizes(1, 2, {lanes_of(GetParam()), panel})) {
        for (const int64_t inputs : {1, 2, 3, 4, 5})
          check_convolution(context, dtype, convolution, inputs, outputs, sizes(1, 7, {}));
      }
    }
    // A stretch of depth ends inside a tap, and a band of 256 pixels inside an image.
    for (const int64_t inputs : {28, 29, 57, 114})
      check_convolution(context, dtype, {square_window(3, 1, 1)}, inputs, panel + 1, {1, 4});
    for (const Convolution& convolution : {Convolution{}, Convolution{square_window(3, 1, 1)}}) {
      check_convolution(BackwardsContext(3, GetParam()), dtype, convolution, 5, panel + 1,
                        sizes(1, 0, {128, 256}));
    }
  }
}

// Channels go two vectors at a time, and pixels away from the edges several at a time.
TEST_P(ConvolutionSizes, Depthwise) {
  const SerialContext context(GetParam());
  const int64_t lanes = lanes_of(GetParam());
  for (const DType dtype : {DType::float32, DType::float16, DType::int8}) {
    for (const Window& window :
         {square_window(3, 1, 1), square_window(3, 2, 1), square_window(5, 1, 2)}) {
      for (const int64_t channels : sizes(2, 3, {lanes, 2 * lanes, 3 * lanes, 4 * lanes}))
        check_convolution(context, dtype, {window, channels}, 1, 1, sizes(1, 13, {}));
    }
  }
}

// Floats go four vectors at a time, and the largest codes in blocks of up to 64 bytes.
TEST_P(ConvolutionSizes, Pools) {
  const int64_t lanes = lanes_of(GetParam());
  const PoolOptions options{square_window(2, 2, 1)};
  Random random(1);
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::int8}) {
    for (const int64_t channels : sizes(1, 9, {16, 32, 64, 4 * lanes, 5 * lanes})) {
      const Array x = whole_numbers(random, dtype, {1, 3, 4, channels}, 30);
      // Averages of four are then whole numbers too.
      for (int64_t i = 0; i < x.elements(); ++i) x.set(i, 4 * x.get(i));
      const Dims shape = pooling_shape(x.shape(), options);
      std::vector<double> largest(shape.product(), -999), where(largest), mean(largest.size());
      for_each_tap(x.shape(), shape, options.window, false, [&](int64_t to, int64_t from, int64_t) {
        for (int64_t c = 0, i = to * channels; c < channels; ++c, ++i) {
          const double value = x.get(from * channels + c);
          if (value > largest[i]) where[i] = static_cast<double>(from);
          largest[i] = std::max(largest[i], value);
          mean[i] += value / 4;
        }
      });
      SCOPED_TRACE(testing::Message() << channels << " channels of " << name_of(dtype));
      Outputs out(dtype, shape.product()), indices(DType::int32, shape.product());
      max_pool(context_, x, out.next(shape), options);
      ASSERT_TRUE(out.holds(largest));
      argmax_pool(context_, x, out.next(shape), indices.next(shape), options);
      ASSERT_TRUE(out.holds(largest) && indices.holds(where));
      average_pool(context_, x, out.next(shape), options);
      ASSERT_TRUE(out.holds(mean));
    }
  }
}

}  // namespace
}  // namespace opsmith::test
