#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/loop_nest.h"
#include "gemm/coded_weights.h"
#include "gemm/stored.h"
#include "graph/constants.h"
#include "graph/matrix_parts.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(BlockProduct);

std::vector<double> rounded_by_block(const Array& x) {
  std::vector<double> values = x.values();
  for (int64_t row = 0, k = x.size(1); row < x.size(0); ++row) {
    for (int64_t first = 0; first < k; first += 32) {
      const std::span block(&values[row * k + first], std::min<int64_t>(32, k - first));
      float size = 0;
      for (const double value : block) size = std::max(size, static_cast<float>(std::abs(value)));
      for (double& value : block)
        value =
            size == 0 ? 0 : std::rint(static_cast<float>(value) * (127 / size)) * (size / 127.0);
    }
  }
  return values;
}

testing::AssertionResult is_product(const Array& out, const std::vector<double>& x,
                                    const std::vector<double>& weights) {
  const int64_t n = out.size(1), k = std::ssize(weights) / n;
  const double largest =
      std::abs(std::ranges::max(weights, {}, [](double w) { return std::abs(w); }));
  for (int64_t i = 0; i < out.elements(); ++i) {
    double sum = 0, size = 0;
    for (int64_t j = 0; j < k; ++j) {
      sum += x[i / n * k + j] * weights[i % n * k + j];
      size += std::abs(x[i / n * k + j]) * largest;
    }
    if (!(std::abs(out.get(i) - sum) <= 2e-6 * size))
      return testing::AssertionFailure()
             << "element " << i << " is " << out.get(i) << ", not " << sum;
  }
  return testing::AssertionSuccess();
}

TEST_P(BlockProduct, EveryKindOfCodesMultipliesQuantizedBlocksAndFloats) {
  for (int seed = 0; seed < 120; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int64_t m = random.pick<int64_t>({1, 1, 2, 3, 5, 8, 13, 37}), n = random.integer(1, 140);
    const int64_t k = random.one_in(2) ? random.integer(1, 200) : 32 * random.integer(1, 9);
    const CodedWeights weights(random, n, k);
    const Array packed = packed_of(context_, weights.matrix);
    const Array x = random.uniform(random.float_dtype(), {m, k}), out(DType::float32, Dims{m, n});
    x.set(random.integer(0, m * k - 1), 90);
    const ConstScaledMatrix rows{x, format_of(x.dtype())};
    linear(context_, rows, packed, out, {.quantize_input = true, .scales_by_block = true});
    ASSERT_TRUE(is_product(out, rounded_by_block(x), weights.values));
    linear(context_, rows, packed, out);
    ASSERT_TRUE(is_product(out, x.values(), weights.values));
  }
}

TEST_P(BlockProduct, TheLargestCodesOverflowNoNarrowSum) {
  using enum NumberFormat;
  for (const NumberFormat format : {int4, int5, int6, int8}) {
    for (const float sign : {-1.0F, 1.0F}) {
      const Stored weights(format, 2, 64, 32, DType::float32, false);
      const Array x(DType::float32, Dims{1, 64}), values(DType::float32, Dims{2, 64}),
          out(DType::float32, Dims{1, 2});
      const FormatTraits& traits = traits_of(format);
      for (int64_t i = 0; i < 128; ++i) values.set(i, i < 64 ? traits.lowest : traits.highest);
      std::fill_n(x.as<float>(), 64, 127 * sign);
      std::fill_n(weights.scales.as<float>(), 4, 1.0F);
      quantize(context_, values, {weights.codes, format});
      linear(context_, {x}, packed_of(context_, weights.matrix), out,
             {.quantize_input = true, .scales_by_block = true});
      EXPECT_TRUE(
          near(out, {64.0 * 127 * sign * traits.lowest, 64.0 * 127 * sign * traits.highest}, 4));
    }
  }
}

TEST_P(BlockProduct, ARowGetsTheSameBitsAmongAnyOthersAndKeepsItsNaNToItself) {
  Random random(1);
  constexpr int64_t m = 70, n = 130, k = 3000;
  const CodedWeights weights(random, n, k);
  const Array packed = packed_of(context_, weights.matrix),
              x = random.uniform(DType::float32, {m, k});
  const Array bias = random.uniform(DType::float32, {n}), all(DType::float32, Dims{m, n / 2}),
              alone = all.clone();
  const LinearOptions options{.bias = bias,
                              .quantize_input = true,
                              .activation = Activation::silu,
                              .gated = true,
                              .scales_by_block = true};
  linear(BackwardsContext(5, GetParam()), {x}, packed, all, options);
  for (int64_t r = 0; r < m; ++r)
    linear(context_, {sliced<void>(x, 0, r, r + 1)}, packed, sliced<void>(alone, 0, r, r + 1),
           options);
  EXPECT_TRUE(all.same_bits(alone));
  x.set(k + 40, INFINITY);
  x.set(2 * k + 5, NAN);
  linear(context_, {x}, packed, all, options);
  for (int64_t i = 0; i < all.elements(); ++i)
    ASSERT_EQ(std::isnan(all.get(i)), i / (n / 2) == 1 || i / (n / 2) == 2);
}

TEST_P(BlockProduct, CodesAreUnpackedGatheredDecodedAndCutAsTheyWere) {
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed), twin(seed);
    const int64_t n = int64_t{2} * (1 + seed % 37), k = 17 + seed * 3;
    const CodedWeights weights(random, n, k), copy(twin, n, k);
    const Array packed = packed_of(context_, weights.matrix), out(DType::float32, Dims{n, k});
    for (const Array* array : {&copy.codes, &copy.scales, &copy.offsets, &copy.factors}) {
      for (int64_t i = 0; array->present() && i < array->elements(); ++i) array->set(i, 0);
    }
    unpack_weights(context_, packed, copy.matrix);
    dequantize(context_, copy.matrix, out);
    ASSERT_TRUE(copy.codes.same_bits(weights.codes));
    for (int64_t i = 0; i < n * k; ++i) ASSERT_NEAR(out.get(i), weights.values[i], 1e-4);

    std::vector<int64_t> rows(n);
    std::iota(rows.begin(), rows.end(), 0);
    const Array gathered(DType::float32, out.shape());
    gather_weights(context_, packed, rows, gathered);
    ASSERT_EQ(gathered.values(), out.values());

    const int64_t column = 16 * random.integer(0, (k - 1) / 16), row = random.integer(0, n / 2 - 1);
    const int64_t width = random.integer(1, k - column), height = n / 2 - row;
    const Constant part = graph::decoded(
        context_, graph::rows_of_weights(context_,
                                         graph::columns_of_weights(
                                             context_, {.matrix = weights.matrix}, {column, width}),
                                         {row, height}, 2));
    for (int64_t i = 0; i < 2 * height * width; ++i) {
      const int64_t source = i / width / height * (n / 2) + row + i / width % height;
      ASSERT_EQ(part.array.as<float>()[i], out.get(source * k + column + i % width));
    }
  }
}

TEST_P(BlockProduct, FeedbackLessensTheErrorOfALayersOutput) {
  // Each input is the last plus a little noise, so the factor is known: it takes differences.
  constexpr int64_t n = 150, k = 96;
  Random random(3);
  const Array values = random.uniform(DType::float32, {n, k}), feedback(DType::float32, Dims{k, k});
  std::vector<int64_t> order(k), repeated(k);
  std::iota(order.rbegin(), order.rend(), 0);
  for (int64_t i = 0; i < k * k; ++i)
    feedback.set(i, i % k == i / k ? 1 : i % k == i / k + 1 ? -1 : 0);
  const auto error_of_output = [&](const Stored& weights) {
    const Array decoded(DType::float32, values.shape());
    dequantize(context_, weights.matrix, decoded);
    double error = 0, later = 0;
    for (int64_t i = n * k - 1; i >= 0; --i) {
      later = (i % k == k - 1 ? 0 : later) + decoded.get(i) - values.get(i);
      error += later * later;
    }
    return error;
  };
  for (const NumberFormat format : {NumberFormat::int4, NumberFormat::uint4, NumberFormat::int5}) {
    const Stored coded(format, n, k, 32, DType::float16, format == NumberFormat::uint4);
    quantize_weights(context_, values, coded.matrix, ColumnImportance::equal);
    const double before = error_of_output(coded);
    quantize_with_feedback(context_, values, order, feedback, coded.matrix);
    EXPECT_LT(error_of_output(coded), before / 8);
    EXPECT_REFUSED(quantize_with_feedback(context_, values, repeated, feedback, coded.matrix),
                   "order must name each column once");
  }
}

TEST(BlockProductChecks, NameTheCause) {
  const SerialContext context;
  const Stored narrow(NumberFormat::int5, 2, 48, 24, DType::float16, false);
  EXPECT_REFUSED(packed_of(context, narrow.matrix), "must be a multiple of 16, got 24");
  const Stored eights(NumberFormat::int4, 2, 48, 8, DType::float16, false);
  const Array x(DType::float32, Dims{1, 48}), out(DType::float32, Dims{1, 2});
  EXPECT_REFUSED(linear(context, {x}, packed_of(context, eights.matrix), out,
                        {.quantize_input = true, .scales_by_block = true}),
                 "scales_by_block needs integer weights in blocks of a multiple of 16");
  ScaledMatrix matrix = narrow.matrix;
  matrix.factor_columns = 48;
  EXPECT_REFUSED(dequantize(context, matrix, x),
                 "has factors, so it needs integer codes, and int8 scales");
}

}  // namespace
}  // namespace opsmith::test
