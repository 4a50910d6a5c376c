#include "opsmith/linear.h"

#include <algorithm>
#include <cmath>

#include "gemm/stored.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Linear);

using enum NumberFormat;

TEST_P(Linear, MatchesFloat64InEveryFormatAndGivesItsWeightsBack) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const auto format = static_cast<NumberFormat>(random.integer(0, static_cast<int>(int7)));
    const int64_t m = size > 100 ? 50 : random.one_in(3) ? 1 : size;
    const int64_t n = size > 100 ? 300 : random.integer(1, 70);
    const int64_t k = random.one_in(3) ? random.integer(250, 1100) : random.integer(1, 80);
    const auto group = random.pick<int64_t>({0, 0, 8, 32, 128});
    const DType scale_dtype =
        is_integer(format) || random.one_in(2) ? random.float_dtype() : DType::uint8;
    const bool has_offsets = is_integer(format) && random.one_in(2);
    const Stored weights(format, n, k, group, scale_dtype, has_offsets),
        returned(format, n, k, group, scale_dtype, has_offsets);
    quantize(context, random.uniform(DType::float32, {n, k}), weights.matrix);
    const Array packed = packed_of(context, weights.matrix);
    unpack_weights(context, packed, returned.matrix);
    ASSERT_TRUE(returned.codes.same_bits(weights.codes) &&
                returned.scales.same_bits(weights.scales) &&
                returned.offsets.same_bits(weights.offsets));

    const Array x = random.uniform(random.float_dtype(), {m, k});
    const Array bias = random.uniform(random.float_dtype(), {n}),
                residual = random.uniform(random.float_dtype(), {m, n});
    const Array out(random.float_dtype(), Dims{m, n}), dense(DType::float32, Dims{n, k});
    const LinearOptions options{bias, residual, -3, 9,
                                (is_integer(format) || format == fp4_e2m1) && random.one_in(2)};
    linear(context, {x, parse_number_format(name_of(x.dtype()))}, packed, out, options);

    dequantize(context, weights.matrix, dense);
    const auto left = options.quantize_input ? dynamically_rounded(context, x) : x.values();
    const auto right = dense.values();
    for (int64_t i = 0; i < m * n; ++i) {
      double exact = bias.get(i % n) + residual.get(i);
      for (int64_t l = 0; l < k; ++l) exact += left[i / n * k + l] * right[i % n * k + l];
      exact = std::clamp(exact, -3.0, 9.0);
      ASSERT_NEAR(
          out.get(i), exact,
          0x1p-21 * static_cast<double>(k + 8) + unit_roundoff(out.dtype()) * std::abs(exact))
          << name_of(format) << " " << m << "x" << n << "x" << k << " at " << i;
    }
  });
}

TEST_P(Linear, StaticLayersGiveThePlainFormulasBytes) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const int64_t m = std::min<int64_t>(size, 50), n = random.integer(1, 70),
                  k = random.integer(1, 600);
    const Array x = random.uniform(DType::int8, {m, k}, -128.99, 128),
                codes = random.uniform(DType::int8, {n, k}, -128.99, 128);
    const Array scales = random.uniform(DType::float32, {n, 1}, 1e-4, 1e-3),
                bias = random.uniform(DType::int32, {n}, -9999, 9999);
    const StaticQuantization given{.input_zero_point = random.integer(-128, 127),
                                   .output_zero_point = random.integer(-20, 20)};
    const Array out(DType::int8, Dims{m, n});
    linear_static(context, x, packed_of(context, {codes, int8, k, scales}), bias, out, given);
    for (int64_t i = 0; i < m * n; ++i) {
      double sum = bias.get(i % n);
      for (int64_t l = 0; l < k; ++l)
        sum += (x.get(i / n * k + l) - static_cast<double>(given.input_zero_point)) *
               codes.get(i % n * k + l);
      const float scaled = std::rint(static_cast<float>(sum) * scales.as<float>()[i % n]);
      ASSERT_EQ(out.get(i),
                std::clamp(scaled + static_cast<float>(given.output_zero_point), -128.0F, 127.0F));
    }
  });
}

// Narrow weights take kernels that add products in 16 bits. The extreme codes, all of one sign, are
// what would saturate those if a range were misjudged.
TEST_P(Linear, IntegerProductsAreExactAtTheEdgeOfEveryRange) {
  Random random(5);
  const int64_t n = 37, k = 1030;
  for (const int extreme : {7, -8, 8, -9, 15, 16, 63, -63, 64, -64, 65, -65, 127, -128}) {
    for (const int64_t m : {1, 2, 13}) {
      for (const double input : {-128, 127}) {
        const Array codes = random.uniform(DType::int8, {n, k}, -3, 3), x(DType::int8, {m, k});
        for (int64_t i = 0; i < k; ++i) codes.set((n - 2) * k + i, extreme);
        for (int64_t i = 0; i < m * k; ++i) x.set(i, input);
        const Array out(DType::float32, {m, n});
        linear(context_, {x, int8}, packed_of(context_, {codes, int8}), out);
        for (int64_t i = 0; i < m * n; ++i) {
          double sum = 0;
          for (int64_t l = 0; l < k; ++l) sum += input * codes.get(i % n * k + l);
          ASSERT_EQ(out.get(i), static_cast<float>(sum)) << extreme << " times " << input;
        }
      }
    }
  }
}

TEST_P(Linear, Int7CodesStayWithin63) {
  const Stored weights(int7, 9, 300, 0, DType::float32, false);
  quantize(context_, Random(6).uniform(DType::float32, {9, 300}), weights.matrix);
  const auto [least, most] = std::ranges::minmax(std::span(weights.codes.as<int8_t>(), 9 * 300));
  EXPECT_EQ(least, -63);
  EXPECT_EQ(most, 63);
}

// bfloat16 times bfloat16 has a kernel of its own where the CPU has the instruction.
TEST_P(Linear, BFloat16PairsMatchFloat64) {
  Random random(7);
  for (const int64_t k : {1, 2, 63, 700}) {
    const int64_t m = 31, n = 70;
    const Array x = random.uniform(DType::bfloat16, {m, k}),
                weights = random.uniform(DType::bfloat16, {n, k}), out(DType::float32, {m, n});
    linear(context_, {x, bfloat16}, packed_of(context_, {weights, bfloat16}), out);
    for (int64_t i = 0; i < m * n; ++i) {
      double exact = 0;
      for (int64_t l = 0; l < k; ++l) exact += x.get(i / n * k + l) * weights.get(i % n * k + l);
      ASSERT_NEAR(out.get(i), exact, 0x1p-22 * static_cast<double>(k)) << k << " at " << i;
    }
  }
}

TEST_P(Linear, RefusesBytesThatAreNotItsOwn) {
  const Array x = Random(0).uniform(DType::float32, {2, 8}), out(DType::float32, Dims{2, 2});
  const Array packed = packed_of(context_, {x});
  EXPECT_REFUSED(linear(context_, {x}, Array(DType::uint8, packed.shape()), out),
                 "not packed ones");
  EXPECT_REFUSED(linear(context_, {x}, {packed.as<uint8_t>(), {packed.size(0) - 4}}, out),
                 "bytes of their");
  if (GetParam() == Isa::scalar) return;
  EXPECT_REFUSED(linear(SerialContext(Isa::scalar), {x}, packed, out), "another instruction set");
}

}  // namespace
}  // namespace opsmith::test
