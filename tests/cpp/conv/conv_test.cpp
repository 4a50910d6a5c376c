#include "opsmith/conv.h"

#include "conv/windows.h"
#include "gemm/stored.h"
#include "support/images.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Convolutions);

Window random_window(Random& random) {
  Window window;
  for (int axis = 0; axis < 2; ++axis) {
    window.size[axis] = random.pick({1, 2, 3, 3});
    window.stride[axis] = random.pick({1, 1, 2, 3});
    window.dilation[axis] = random.pick({1, 1, 2});
    window.padding_before[axis] = random.integer(0, window.size[axis] - 1);
    window.padding_after[axis] = random.integer(0, window.size[axis] - 1);
  }
  return window;
}

TEST_P(Convolutions, MatchAPlainLoopOnAnyNumberOfThreads) {
  Random random(1);
  for (int trial = 0; trial < 150; ++trial) {
    SCOPED_TRACE(trial);
    const Convolution convolution{random_window(random), random.pick({1, 1, 3, 37}),
                                  random.one_in(4)};
    const int64_t groups = convolution.groups;
    const int64_t inputs = groups > 3 ? 1 : random.pick({1, 3, 8, groups == 1 ? 67 : 5});
    const int64_t outputs =
        groups > 3 ? random.pick({1, 1, 2}) : random.pick({1, 7, groups == 1 ? 70 : 9});
    const Reals x(
        random, any_real_dtype(random),
        {random.integer(1, 2), random.integer(5, 7), random.integer(5, 14), groups * inputs});
    const int64_t n = groups * outputs,
                  k = convolution.window.size[0] * convolution.window.size[1] * inputs;
    const Reals weights(
        random, x.coded ? random.pick({DType::int8, DType::uint8}) : random.float_dtype(), {n, k});
    const int64_t weights_zero =
        weights.array.dtype() == DType::uint8 ? weights.quantization.zero_point : 0;
    const Array scales =
        random.uniform(DType::float32, {n, 1}, 0.1 / static_cast<double>(k + 20), 0.01);
    ConstScaledMatrix matrix{weights.array, parse_number_format(name_of(weights.array.dtype()))};
    if (x.coded) {
      matrix.scales = scales;
      matrix.zero_point = weights_zero;
    }
    const Array packed(DType::uint8, {packed_weights_bytes(GetParam(), matrix)});
    pack_weights(context_, matrix, packed);

    const Dims shape = convolution_shape(x.array.shape(), n, convolution);
    const Reals out(random, x.coded ? x.array.dtype() : random.float_dtype(), shape);
    const Array bias = random.uniform(x.coded ? DType::int32 : DType::float32, {n}, -9, 9);
    const auto requantization = random.pick({Requantization::fp32, Requantization::rndnu});
    SCOPED_TRACE(::testing::Message()
                 << groups << " groups of " << inputs << " to " << outputs << ", k " << k << ", "
                 << name_of(weights.array.dtype()) << " weights, requantization "
                 << static_cast<int>(requantization));
    const auto run = [&](const Context& context, const View& to) {
      if (!x.coded)
        return convolve(context, x.array, packed, to, convolution, {.bias = bias, .max = 20});
      convolve_static(context, x.array, packed, bias, to, convolution,
                      {.input_scale = x.quantization.scale,
                       .input_zero_point = x.quantization.zero_point,
                       .output_scale = out.quantization.scale,
                       .output_zero_point = out.quantization.zero_point,
                       .requantization = requantization});
    };
    const Array again(out.array.dtype(), shape);
    run(SerialContext(GetParam()), out.array);
    run(BackwardsContext(5, GetParam()), again);
    ASSERT_TRUE(again.same_bits(out.array));

    const std::vector<double> image = x.array.values(), filters = weights.array.values();
    std::vector<double> sums(shape.product());
    for_each_tap(x.array.shape(), shape, convolution.window, convolution.transposed,
                 [&](int64_t to, int64_t from, int64_t tap) {
                   for (int64_t o = 0; o < n; ++o) {
                     for (int64_t c = 0; c < inputs; ++c) {
                       sums[to * n + o] +=
                           (image[(from * groups + o / outputs) * inputs + c] -
                            static_cast<double>(x.quantization.zero_point)) *
                           (filters[o * k + tap * inputs + c] - static_cast<double>(weights_zero));
                     }
                   }
                 });
    for (int64_t i = 0; i < shape.product(); ++i) {
      const double sum = sums[i] + bias.get(i % n);
      ASSERT_TRUE(out.holds(
          i, x.coded ? sum * x.quantization.scale * scales.get(i % n) : std::min(sum, 20.0),
          2e-6 * static_cast<double>(k)));
    }
  }
}

/// A float32 layer with as much padding as keeps the size, and its results in float64.
struct DenseLayer {
  DenseLayer(Random& random, const Context& context, const Dims& image, int64_t outputs,
             int64_t dilation)
      : convolution{
            {{3, 3}, {1, 1}, {dilation, dilation}, {dilation, dilation}, {dilation, dilation}}},
        x(random.uniform(DType::float32, image)),
        weights(random.uniform(DType::float32, {outputs, 9 * image[3]})),
        packed(packed_of(context, {weights})),
        shape(convolution_shape(image, outputs, convolution)) {}

  std::vector<double> exact() const {
    const int64_t n = shape[3], inputs = x.size(3);
    const std::vector<double> image = x.values(), filters = weights.values();
    std::vector<double> sums(shape.product());
    for_each_tap(
        x.shape(), shape, convolution.window, false, [&](int64_t to, int64_t from, int64_t tap) {
          for (int64_t o = 0; o < n; ++o) {
            for (int64_t c = 0; c < inputs; ++c)
              sums[to * n + o] += image[from * inputs + c] * filters[(o * 9 + tap) * inputs + c];
          }
        });
    return sums;
  }

  Array result(const Context& context, bool winograd) const {
    Array out(DType::float32, shape);
    convolve(context, x, packed, out, convolution, {.winograd = winograd});
    return out;
  }

  Convolution convolution;
  Array x, weights, packed;
  Dims shape;
};

TEST_P(Convolutions, WinogradIsWithinItsStatedError) {
  Random random(5);
  for (const Dims& image : {Dims{1, 16, 16, 64}, Dims{2, 13, 19, 72}, Dims{3, 7, 8, 136}}) {
    const DenseLayer layer(random, context_, image, random.integer(60, 75), 1);
    const Array fast = layer.result(SerialContext(GetParam()), true);
    ASSERT_FALSE(fast.same_bits(layer.result(context_, false))) << "Winograd was not chosen";
    ASSERT_TRUE(fast.same_bits(layer.result(BackwardsContext(5, GetParam()), true)));
    const std::vector<double> exact = layer.exact();
    const double largest = std::ranges::max(exact, {}, [](double x) { return std::abs(x); });
    for (int64_t i = 0; i < fast.elements(); ++i)
      ASSERT_NEAR(fast.get(i), exact[i], 1e-5 * std::abs(largest)) << i;
  }
}

// A transform would spread such a value to outputs whose windows do not hold it.
TEST_P(Convolutions, WinogradLeavesExtremeInputsToTheDirectMethod) {
  Random random(6);
  const DenseLayer layer(random, context_, {1, 16, 16, 64}, 64, 1);
  for (const double extreme : {double{NAN}, double{INFINITY}, -1e37}) {
    layer.x.set(64 * (16 * 5 + 5), extreme);
    EXPECT_TRUE(layer.result(context_, true).same_bits(layer.result(context_, false))) << extreme;
  }
}

TEST_P(Convolutions, WinogradLeavesExtremeWeightsToTheDirectMethod) {
  Random random(6);
  DenseLayer layer(random, context_, {1, 16, 16, 64}, 64, 1);
  for (const double extreme : {double{INFINITY}, 1e21}) {
    layer.weights.set(63 * 9 * 64 + 70, extreme);
    layer.packed = packed_of(context_, {layer.weights});
    EXPECT_TRUE(layer.result(context_, true).same_bits(layer.result(context_, false))) << extreme;
  }
}

TEST_P(Convolutions, TapsThatLieInThePaddingAreSkipped) {
  Random random(7);
  for (const int64_t dilation : {5, 11, 12, 36}) {
    const DenseLayer layer(random, context_, {2, 12, 17, 150}, 21, dilation);
    const Array out = layer.result(context_, true);
    ASSERT_TRUE(out.same_bits(layer.result(BackwardsContext(7, GetParam()), true)));
    const std::vector<double> exact = layer.exact();
    for (int64_t i = 0; i < out.elements(); ++i)
      ASSERT_NEAR(out.get(i), exact[i], 1e-4) << dilation;
  }
}

TEST_P(Convolutions, SparseWeightsMatchAPlainLoop) {
  Random random(2);
  for (int trial = 0; trial < 30; ++trial) {
    const int64_t inputs = random.integer(1, 30), outputs = random.integer(1, 30),
                  pixels = random.integer(1, 150);
    const std::vector<int64_t> offsets = offsets_of(random.integers(outputs, 6));
    const Array channels(random.index_dtype(), random.integers(offsets.back(), inputs - 1));
    const Array values = random.uniform(DType::float32, {offsets.back()});
    const Reals x(random, random.float_dtype(), {inputs, pixels}),
        out(random, random.float_dtype(), {outputs, pixels});
    const auto image = [&](const Array& planes) {
      return View(planes.data(), planes.dtype(), {1, 1, pixels, planes.size(0)}, {0, 0, 1, pixels});
    };
    convolve_sparse(context_, image(x.array), {offsets, channels, values}, image(out.array));
    for (int64_t i = 0; i < outputs * pixels; ++i) {
      double sum = 0;
      for (int64_t e = offsets[i / pixels]; e < offsets[i / pixels + 1]; ++e)
        sum += values.get(e) * x[static_cast<int64_t>(channels.get(e)) * pixels + i % pixels];
      ASSERT_TRUE(out.holds(i, sum, 1e-5));
    }
  }
}

TEST_P(Convolutions, PoolsMatchAPlainLoop) {
  Random random(3);
  for (int trial = 0; trial < 60; ++trial) {
    SCOPED_TRACE(trial);
    PoolOptions options{random_window(random), random.one_in(2), false};
    options.window.dilation = {1, 1};
    const int64_t channels = random.pick({1, 5, 19, 83});
    const Reals x(random, any_real_dtype(random),
                  {2, random.integer(3, 7), random.integer(3, 7), channels});
    const Dims shape = pooling_shape(x.array.shape(), options);
    const Reals largest(random, x.array.dtype(), shape), found(random, x.array.dtype(), shape),
        mean(random, x.array.dtype(), shape);
    const Array indices(DType::int32, shape);
    max_pool(context_, x.view(), largest.view(), options);
    argmax_pool(context_, x.view(), found.view(), indices, options);
    average_pool(context_, x.view(), mean.view(), options);

    std::vector<double> best(shape.product(), -9), where(best), sums(best.size()), counts(sums);
    for_each_tap(x.array.shape(), shape, options.window, false,
                 [&](int64_t to, int64_t from, int64_t) {
                   for (int64_t c = 0, i = to * channels; c < channels; ++c, ++i) {
                     const double value = x[from * channels + c];
                     if (value > best[i])
                       where[i] = static_cast<double>(from % (x.array.size(1) * x.array.size(2)));
                     best[i] = std::max(best[i], value);
                     sums[i] += value;
                     ++counts[i];
                   }
                 });
    ASSERT_HOLDS(indices, where);
    for (int64_t i = 0; i < shape.product(); ++i) {
      ASSERT_TRUE(largest.holds(i, best[i]));
      ASSERT_TRUE(found.holds(i, best[i]));
      ASSERT_TRUE(mean.holds(i, sums[i] / counts[i]));
    }
  }
}

TEST_P(Convolutions, ResizingMixesTheFourNeighbours) {
  Random random(4);
  for (int trial = 0; trial < 20; ++trial) {
    const int64_t channels = random.integer(1, 40);
    const Reals x(random, any_real_dtype(random), {1, 2, 2, channels}),
        out(random, x.array.dtype(), {1, 3, 5, channels});
    resize_bilinear(context_, x.view(), out.view(), true);
    for (int64_t i = 0; i < out.array.elements(); ++i) {
      const int64_t c = i % channels, row = i / channels / 5, column = i / channels % 5;
      const auto along = [&](int64_t first) {
        return std::lerp(x[first + c], x[first + channels + c], static_cast<double>(column) / 4);
      };
      ASSERT_TRUE(
          out.holds(i, std::lerp(along(0), along(2 * channels), static_cast<double>(row) / 2)));
    }
  }
}

}  // namespace
}  // namespace opsmith::test
