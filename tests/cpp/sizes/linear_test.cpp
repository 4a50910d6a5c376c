#include <cmath>

#include "gemm/stored.h"
#include "sizes/sizes.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(LinearSizes);

// One row decodes in registers, and more go in tiles of up to six.
constexpr int64_t most_rows = 7;

/// `left` [most_rows, k] times the transpose of `right` [n, k].
std::vector<double> exact_layer(const std::vector<double>& left, const std::vector<double>& right,
                                int64_t n, int64_t k) {
  std::vector<double> sums(most_rows * n);
  for (int64_t i = 0; i < most_rows * n; ++i) {
    for (int64_t l = 0; l < k; ++l) sums[i] += left[i / n * k + l] * right[i % n * k + l];
  }
  return sums;
}

/// Calls `run(x, out, options)` on the last rows of `x`, for each number of them. Even numbers are
/// plain products, and odd ones have a bias.
testing::AssertionResult right_at_each_height(const Array& x, const std::vector<double>& exact,
                                              const Array& bias, Outputs& out, const auto& run) {
  const int64_t n = bias.size(0), k = x.size(1);
  for (int64_t m = 1; m <= most_rows; ++m) {
    run(last_rows(x, m), out.next(Dims{m, n}), LinearOptions{m % 2 == 0 ? ConstView() : bias});
    bool all = out.margin_is_intact();
    for (int64_t i = 0; i < m * n; ++i) {
      const double expected = exact[(most_rows - m) * n + i] + (m % 2 == 0 ? 0 : bias.get(i % n));
      all &= std::abs(out.get(i) - expected) <= 0x1p-21 * static_cast<double>(k + 8);
    }
    if (!all) return testing::AssertionFailure() << m << "x" << n << "x" << k;
  }
  return testing::AssertionSuccess();
}

void check_packed(Isa isa, NumberFormat format, int64_t group, bool offsets) {
  SCOPED_TRACE(testing::Message() << name_of(format) << " in groups of " << group << " "
                                  << offsets);
  const SerialContext context(isa);
  const int64_t panel = float_kernels(isa).float32.columns;
  const bool takes_integers = is_integer(format) || format == NumberFormat::fp4_e2m1;
  Outputs out(DType::float32, most_rows * 3 * panel);
  // Depth is padded to 8, nibbles are summed in runs of 32, and a stretch has 256 to 1024 codes.
  for (const int64_t k : {1, 7, 8, 9, 31, 32, 33, 256, 257, 513, 1025}) {
    if (k > 257 && !takes_integers) break;
    Random random(k);
    const Array x = random.uniform(DType::float32, {most_rows, k});
    const auto plain = x.values(), rounded = dynamically_rounded(context, x);
    for (const int64_t n : {panel - 1, panel, 2 * panel + 1}) {
      if (k > 33 && n > panel) break;
      const Stored weights(format, n, k, group, DType::float32, offsets);
      const Array dense = random.uniform(DType::float32, {n, k});
      quantize(context, dense, weights.matrix);
      dequantize(context, weights.matrix, dense);
      const Array packed = packed_of(context, weights.matrix),
                  bias = random.uniform(DType::float32, {n});
      for (const bool integers : {false, true}) {
        if (integers && !takes_integers) break;
        ASSERT_TRUE(right_at_each_height(
            x, exact_layer(integers ? rounded : plain, dense.values(), n, k), bias, out,
            [&](const View& rows, const View& y, LinearOptions options) {
              options.quantize_input = integers;
              linear(context, {rows}, packed, y, options);
            }))
            << (integers ? " with quantized rows" : "");
      }
    }
  }
}

TEST_P(LinearSizes, PackedWeightsInEveryFormat) {
  for (int number = 0; number <= static_cast<int>(NumberFormat::fp4_e2m1); ++number) {
    const auto format = static_cast<NumberFormat>(number);
    check_packed(GetParam(), format, 0, false);
    // Groups of 24 straddle the stretches and the runs.
    if (code_bits(format) <= 8) check_packed(GetParam(), format, 24, is_integer(format));
  }
}

TEST_P(LinearSizes, WeightsThatAreNotPacked) {
  const SerialContext context(GetParam());
  const int64_t panel = float_kernels(GetParam()).float32.columns;
  const std::set<int64_t> widths = sizes(1, 7, {panel, 2 * panel});
  Outputs out(DType::float32, most_rows * *widths.rbegin());
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::int8}) {
    for (const int64_t k : {0, 1, 15, 16, 17, 63, 64, 224, 257}) {
      Random random(k);
      const Array x = whole_numbers(random, dtype, {most_rows, k}, 100);
      for (const int64_t n : widths) {
        const Array weights = whole_numbers(random, dtype, {n, k}, 100);
        ASSERT_TRUE(right_at_each_height(
            x, exact_layer(x.values(), weights.values(), n, k),
            whole_numbers(random, DType::float32, {n}, 100), out,
            [&](const View& rows, const View& y, const LinearOptions& options) {
              linear_unpacked(context, rows, weights, y, options);
            }))
            << " of " << name_of(dtype);
      }
    }
  }
}

TEST_P(LinearSizes, StaticLayers) {
  const SerialContext context(GetParam());
  const int64_t panel = float_kernels(GetParam()).float32.columns;
  const std::set<int64_t> widths = sizes(1, 5, {lanes_of(GetParam()), panel, 2 * panel});
  Outputs out(DType::int8, most_rows * *widths.rbegin());
  for (const int64_t k : {1, 3, 4, 5, 8, 9, 513}) {
    Random random(k);
    const Array x = whole_numbers(random, DType::int8, {most_rows, k}, 3);
    for (const int64_t n : widths) {
      // With scales of one, both ways of requantizing give the clamped sum.
      const Array codes = whole_numbers(random, DType::int8, {n, k}, 3);
      const Array packed = packed_of(context, {codes, NumberFormat::int8, k});
      const auto exact = exact_layer(x.values(), codes.values(), n, k);
      for (int64_t m = 1; m <= most_rows; ++m) {
        for (const auto way : {Requantization::fp32, Requantization::rndnu}) {
          linear_static(context, last_rows(x, m), packed, {}, out.next(Dims{m, n}),
                        {.requantization = way});
          bool all = out.margin_is_intact();
          for (int64_t i = 0; i < m * n; ++i)
            all &= out.get(i) == std::clamp(exact[(most_rows - m) * n + i], -128.0, 127.0);
          ASSERT_TRUE(all) << m << "x" << n << "x" << k;
        }
      }
    }
  }
}

}  // namespace
}  // namespace opsmith::test
