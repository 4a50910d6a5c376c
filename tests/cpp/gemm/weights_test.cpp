// The search for a layer's scales, and the operators that read part of its packed weights.

#include <algorithm>
#include <cmath>
#include <vector>

#include "gemm/stored.h"
#include "opsmith/error.h"
#include "opsmith/linear.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Weights);

using enum NumberFormat;

std::vector<double> values_of(const Context& context, const ScaledMatrix& matrix) {
  const Array dense(DType::float32, Dims{matrix.codes.size(0), matrix.columns});
  dequantize(context, matrix, dense);
  return dense.values();
}

double squared_error(const std::vector<double>& values, const Array& exact) {
  double sum = 0;
  for (int64_t i = 0; i < exact.elements(); ++i) sum += std::pow(values[i] - exact.get(i), 2);
  return sum;
}

Stored random_weights(Random& random, const Context& context, int64_t n, int64_t k) {
  const auto format = static_cast<NumberFormat>(random.integer(0, static_cast<int>(fp4_e2m1)));
  Stored weights(format, n, k, random.pick<int64_t>({0, 8, 32}),
                 is_integer(format) || random.one_in(2) ? random.float_dtype() : DType::uint8,
                 is_integer(format) && random.one_in(2));
  quantize(context, random.uniform(DType::float32, {n, k}), weights.matrix);
  return weights;
}

TEST_P(Weights, TheSearchIsNeverWorseKeepsZerosAndGivesTheScalarLevelsBytes) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const auto format = random.pick({int8, uint8, int4, uint4});
    const int64_t n = std::min<int64_t>(size, 40), k = random.integer(1, 300);
    const auto group = random.pick<int64_t>({0, 8, 32});
    const DType scale_dtype = random.float_dtype();
    const bool has_offsets = random.one_in(2);
    const auto fresh = [&] { return Stored(format, n, k, group, scale_dtype, has_offsets); };
    const Array values = random.uniform(DType::float32, {n, k});
    for (int64_t i = 0; i < n * k; i += 50) values.as<float>()[i] = 0;

    const Stored spanning = fresh();
    quantize(context, values, spanning.matrix);
    for (const auto importance : {ColumnImportance::equal, ColumnImportance::inverse_variance}) {
      const Stored searched = fresh(), scalar = fresh();
      quantize_weights(context, values, searched.matrix, importance);
      quantize_weights(SerialContext(Isa::scalar), values, scalar.matrix, importance);
      ASSERT_TRUE(searched.codes.same_bits(scalar.codes) &&
                  searched.scales.same_bits(scalar.scales) &&
                  searched.offsets.same_bits(scalar.offsets));
      const auto found = values_of(context, searched.matrix);
      for (int64_t i = 0; i < n * k; i += 50) ASSERT_EQ(found[i], 0);
      const double slack = importance == ColumnImportance::equal ? 1.001 : 1.5;
      ASSERT_LE(squared_error(found, values),
                slack * squared_error(values_of(context, spanning.matrix), values) + 1e-10);
    }
  });
}

TEST_P(Weights, TheSearchGainsAtAnyMagnitude) {
  const SerialContext context(GetParam());
  for (const float magnitude : {1e-25F, 1.0F, 3e38F}) {
    const Array values(DType::float32, Dims{16, 256});
    for (int64_t i = 0; i < values.elements(); ++i)
      values.as<float>()[i] = magnitude * static_cast<float>(std::pow(std::sin(i * i + 1), 3));
    const Stored spanning(int4, 16, 256, 32, DType::float32, true),
        searched(int4, 16, 256, 32, DType::float32, true);
    quantize(context, values, spanning.matrix);
    quantize_weights(context, values, searched.matrix, ColumnImportance::equal);
    EXPECT_LT(squared_error(values_of(context, searched.matrix), values),
              0.85 * squared_error(values_of(context, spanning.matrix), values))
        << magnitude;
  }
}

TEST_P(Weights, GatheredRowsAreThoseOfTheDequantizedMatrix) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const int64_t n = random.integer(1, 150), k = random.integer(1, 100);
    const Stored weights = random_weights(random, context, n, k);
    const Array packed = packed_of(context, weights.matrix);
    std::vector<int32_t> rows(size);
    for (int32_t& row : rows) row = static_cast<int32_t>(random.integer(0, n - 1));
    const Array out(DType::float32, Dims{size, k});
    gather_weights(context, packed, rows, out);
    const auto dense = values_of(context, weights.matrix);
    for (int64_t i = 0; i < size * k; ++i) ASSERT_EQ(out.get(i), dense[rows[i / k] * k + i % k]);
    if (size == 0) return;
    rows.back() = static_cast<int32_t>(random.one_in(2) ? n : -1);
    EXPECT_THROW(gather_weights(context, packed, rows, out), Error);
  });
}

TEST_P(Weights, EachGroupOfRowsMultipliesItsSlice) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const int64_t m = std::min<int64_t>(size, 20), k = random.integer(1, 80);
    const auto n = random.pick<int64_t>({1, 7, 64, 70}), first = random.pick<int64_t>({0, 5, 128});
    std::vector<int64_t> ends(random.integer(1, 4));
    for (int64_t& end : ends) end = random.integer(0, m);
    std::ranges::sort(ends);
    const Stored weights = random_weights(random, context, first + std::ssize(ends) * n, k);
    const NumberFormat format = weights.matrix.format;
    const Array packed = packed_of(context, weights.matrix);
    const Array x = random.uniform(random.float_dtype(), {m, k});
    const Array bias = random.uniform(random.float_dtype(), {n}), out(DType::float32, Dims{m, n});
    SlicedLinearOptions options{first, ends, bias,
                                (is_integer(format) || format == fp4_e2m1) && random.one_in(2)};
    linear_sliced(context, x, packed, out, options);

    const auto left = options.quantize_input ? dynamically_rounded(context, x) : x.values();
    const auto right = values_of(context, weights.matrix);
    for (int64_t i = 0; i < m * n; ++i) {
      const int64_t group = std::ranges::upper_bound(ends, i / n) - ends.begin();
      double exact = 0;
      if (group < std::ssize(ends)) {
        exact = bias.get(i % n);
        const int64_t row = first + group * n + i % n;
        for (int64_t l = 0; l < k; ++l) exact += left[i / n * k + l] * right[row * k + l];
      }
      ASSERT_NEAR(out.get(i), exact, 0x1p-20 * static_cast<double>(k + 8)) << name_of(format);
    }
    ++options.first_row;
    EXPECT_THROW(linear_sliced(context, x, packed, out, options), Error);
  });
}

}  // namespace
}  // namespace opsmith::test
