#include <cmath>
#include <numbers>

#include "gemm/stored.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Activations);

double activated(Activation activation, double x) {
  switch (activation) {
    case Activation::none:
      return x;
    case Activation::gelu:
      return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Activation::gelu_tanh:
      return x / (1 + std::exp(-std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::silu:
      return x / (1 + std::exp(-x));
    case Activation::hardswish:
      return x * std::clamp(x + 3, 0.0, 6.0) / 6;
    case Activation::sigmoid:
      return 1 / (1 + std::exp(-x));
    case Activation::tanh:
      return std::tanh(x);
  }
  return NAN;
}

// A weight of 1 passes each input to the activation unchanged.
TEST_P(Activations, ErrorsAreWithinTheStatedBound) {
  std::vector<float> x{1e30F, -1e30F, 3e38F, -3e38F};
  for (float value = 1e-6F; value < 200; value *= 1.002F) x.insert(x.end(), {value, -value});
  std::vector<float> out(x.size());
  const Array one(DType::float32, Dims{1, 1});
  one.set(0, 1);
  const Array packed = packed_of(context_, {one});
  const Dims column{std::ssize(x), 1};
  for (int number = 1; number <= static_cast<int>(Activation::tanh); ++number) {
    const auto activation = static_cast<Activation>(number);
    EXPECT_EQ(parse_activation(name_of(activation)), activation);
    const auto apply = [&] {
      linear(context_, {{x.data(), column}}, packed, {out.data(), column},
             {.activation = activation});
    };
    apply();
    for (size_t i = 0; i < x.size(); ++i) {
      const double exact = activated(activation, x[i]);
      ASSERT_NEAR(out[i], exact, 5e-7 * std::abs(exact) + 1e-7)
          << name_of(activation) << " of " << x[i];
    }
    const float first = std::exchange(x[0], NAN);
    apply();
    EXPECT_TRUE(std::isnan(out[0])) << name_of(activation);
    x[0] = first;
  }
}

TEST_P(Activations, StepsComeInTheirOrderInEveryKindOfProduct) {
  using enum NumberFormat;
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const NumberFormat format = random.pick({float32, bfloat16, int8, int7, int4});
    const int64_t m = size > 100 ? 50 : random.one_in(3) ? 1 : size;
    const int64_t half = size > 100 ? 150 : random.integer(1, 40), n = 2 * half;
    const int64_t k = random.one_in(3) ? random.integer(250, 1100) : random.integer(1, 80);
    const Stored weights(format, n, k, random.pick({0, 32}), DType::float32, false);
    quantize(context, random.uniform(DType::float32, {n, k}, -0.3, 0.3), weights.matrix);
    const bool gated = random.one_in(2);
    const int64_t columns = gated ? half : n;
    const Array x = random.uniform(DType::float32, {m, k}),
                bias = random.uniform(DType::float32, {n});
    const Array residual = random.uniform(random.float_dtype(), {m, columns});
    const Array out(random.float_dtype(), {m, columns}), dense(DType::float32, {n, k});
    const LinearOptions options{.bias = bias,
                                .residual = residual,
                                .max = 2,
                                .quantize_input = is_integer(format) && random.one_in(2),
                                .activation = static_cast<Activation>(random.integer(0, 6)),
                                .gated = gated};
    if (format == float32 && random.one_in(2)) {
      linear_unpacked(context, x, weights.codes, out, options);
    } else {
      linear(context, {x}, packed_of(context, weights.matrix), out, options);
    }

    dequantize(context, weights.matrix, dense);
    const auto left = options.quantize_input ? dynamically_rounded(context, x) : x.values();
    const auto right = dense.values();
    const auto sum = [&](int64_t row, int64_t output) {
      double total = bias.get(output);
      for (int64_t l = 0; l < k; ++l) total += left[row * k + l] * right[output * k + l];
      return total;
    };
    for (int64_t i = 0; i < m * columns; ++i) {
      const double first = sum(i / columns, i % columns);
      const double exact = std::min(
          2.0, gated ? activated(options.activation, first) * sum(i / columns, half + i % columns) +
                           residual.get(i)
                     : activated(options.activation, first + residual.get(i)));
      ASSERT_NEAR(
          out.get(i), exact,
          0x1p-21 * static_cast<double>(k + 8) + unit_roundoff(out.dtype()) * std::abs(exact))
          << name_of(format) << " " << name_of(options.activation) << (gated ? ", gated, " : " ")
          << m << "x" << n << "x" << k << " at " << i;
    }
  });
}

// Which steps a layer has decides whether a microkernel applies them, so this tries every subset.
// Its 150 columns have whole vectors and a ragged end on every level.
TEST_P(Activations, NoSubsetOfTheStepsLosesOne) {
  using enum NumberFormat;
  constexpr int64_t m = 7, n = 150, k = 16;
  Random random(3);
  const Array x = random.uniform(DType::float32, {m, k}), out(DType::float32, {m, n});
  const Array residual = random.uniform(DType::float32, {m, n}), dense(DType::float32, {n, k});
  const auto vector = [&](int64_t size) { return random.uniform(DType::float32, {size}, 1, 2); };
  const Array inner_bias = vector(n), row_scales = vector(m), scales = vector(n), bias = vector(n);
  for (const auto& [format, group] : {std::pair(float32, 0), {int8, 0}, {int4, 8}}) {
    const Stored weights(format, n, k, group, DType::float32, false);
    quantize(context_, random.uniform(DType::float32, {n, k}), weights.matrix);
    dequantize(context_, weights.matrix, dense);
    const Array packed = packed_of(context_, weights.matrix);
    const auto left = is_integer(format) ? dynamically_rounded(context_, x) : x.values();
    std::vector<double> sums(m * n);
    for (int64_t i = 0; i < m * n * k; ++i)
      sums[i / k] += left[i / k / n * k + i % k] * dense.get(i % (n * k));
    for (int steps = 0; steps < 128; ++steps) {
      const auto given = [&](int step, const Array& array) {
        return (steps >> step & 1) != 0 ? ConstView(array) : ConstView();
      };
      const LinearOptions options{
          .bias = given(0, bias),
          .residual = given(1, residual),
          .min = (steps & 32) != 0 ? 0.5F : -INFINITY,
          .quantize_input = is_integer(format),
          .inner_bias = given(2, inner_bias),
          .row_scales = given(3, row_scales),
          .column_scales = given(4, scales),
          .activation = (steps & 64) != 0 ? Activation::hardswish : Activation::none};
      linear(context_, {x}, packed, out, options);
      for (int64_t i = 0; i < m * n; i += 11) {
        double exact = sums[i] + (options.inner_bias.present() ? inner_bias.get(i % n) : 0);
        if (options.row_scales.present()) exact *= row_scales.get(i / n);
        if (options.column_scales.present()) exact *= scales.get(i % n);
        if (options.bias.present()) exact += bias.get(i % n);
        if (options.residual.present()) exact += residual.get(i);
        ASSERT_NEAR(out.get(i), std::max<double>(activated(options.activation, exact), options.min),
                    1e-4)
            << name_of(format) << " with steps " << steps << " at " << i;
      }
    }
  }
}

}  // namespace
}  // namespace opsmith::test
