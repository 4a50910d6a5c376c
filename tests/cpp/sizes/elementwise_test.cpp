#include "opsmith/elementwise.h"

#include "sizes/sizes.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(ElementwiseSizes);

constexpr DType real_dtypes[] = {DType::float32, DType::float16, DType::bfloat16, DType::int8};

// Rows go four vectors at a time, then by single vectors, and codes in blocks of 512.
TEST_P(ElementwiseSizes, Maps) {
  Random random(1);
  for (const DType dtype : real_dtypes) {
    Outputs out(dtype, 2 * 514), floats(DType::float32, 2 * 514);
    for (const int64_t n : sizes(1, 5 * lanes_of(GetParam()) + 1, {64, 256, 512})) {
      SCOPED_TRACE(testing::Message() << n << " of " << name_of(dtype));
      const Array x = whole_numbers(random, dtype, {2, n}, 9),
                  row = whole_numbers(random, dtype, {n}, 9);
      const Array column = whole_numbers(random, dtype, {2, 1}, 9);
      const auto each = [&](const auto& formula) {
        std::vector<double> values(2 * n);
        for (int64_t i = 0; i < 2 * n; ++i)
          values[i] = formula(x.get(i), row.get(i % n), column.get(i / n));
        return values;
      };
      unary(context_, Unary::abs, row, out.next(x.shape()));
      ASSERT_TRUE(out.holds(each([](double, double b, double) { return std::abs(b); })));
      binary(context_, Binary::sub, x, row, out.next(x.shape()));
      ASSERT_TRUE(out.holds(each([](double a, double b, double) { return a - b; })));
      binary(context_, Binary::mul, column, x, out.next(x.shape()));
      ASSERT_TRUE(out.holds(each([](double a, double, double c) { return a * c; })));
      multiply_add(context_, x, row, column, out.next(x.shape()));
      ASSERT_TRUE(out.holds(each([](double a, double b, double c) { return a * b + c; })));
      convert(context_, row, floats.next(x.shape()));
      ASSERT_TRUE(floats.holds(each([](double, double b, double) { return b; })));
    }
  }
}

void check_reductions(const Context& context, DType dtype, int64_t reduced, int64_t inner) {
  SCOPED_TRACE(testing::Message() << reduced << " x " << inner << " of " << name_of(dtype));
  Random random(reduced + inner);
  // Each extreme is in the last place, which a loop that stops early would miss.
  const Array x = whole_numbers(random, dtype, {2, reduced, inner}, 1);
  for (int64_t i = 0; i < inner; ++i) {
    x.set((reduced - 1) * inner + i, 5);
    x.set((2 * reduced - 1) * inner + i, -5);
  }
  std::vector<double> sums(2 * inner), least(2 * inner, 9), greatest(2 * inner, -9);
  for (int64_t i = 0; i < x.elements(); ++i) {
    const int64_t to = i / (reduced * inner) * inner + i % inner;
    sums[to] += x.get(i);
    least[to] = std::min(least[to], x.get(i));
    greatest[to] = std::max(greatest[to], x.get(i));
  }
  for (double& sum : sums) sum = dtype == DType::int8 ? std::clamp(sum, -128.0, 127.0) : sum;
  Outputs out(dtype, 2 * inner), other(dtype, 2 * inner);
  const Dims shape{2, 1, inner};
  reduce(context, Reduction::sum, x, out.next(shape));
  ASSERT_TRUE(out.holds(sums));
  reduce_range(context, x, out.next(shape), other.next(shape));
  ASSERT_TRUE(out.holds(least) && other.holds(greatest));
}

// Rows are folded in chunks of 4096. Columns go 1024 together, by 16 rows, in chunks of 256.
TEST_P(ElementwiseSizes, Reductions) {
  const BackwardsContext context(3, GetParam());
  const int64_t lanes = lanes_of(GetParam());
  for (const DType dtype : {DType::float32, DType::float16, DType::int8}) {
    for (const int64_t count : sizes(1, 5 * lanes + 1, {8 * lanes, 2048, 4096}))
      check_reductions(context, dtype, count, 1);
    for (const int64_t inner : sizes(2, 2, {lanes, 4 * lanes})) {
      for (const int64_t count : {2, 16, 17, 256, 257})
        check_reductions(context, dtype, count, inner);
    }
    for (const int64_t inner : sizes(1, 0, {1024})) check_reductions(context, dtype, 17, inner);
  }
}

// A row's total is carried into float64 every 256 vectors.
TEST_P(ElementwiseSizes, Softmax) {
  const int64_t lanes = lanes_of(GetParam());
  Random random(2);
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    for (const int64_t n : sizes(1, 5 * lanes + 1, {8 * lanes, 256 * lanes})) {
      const Array x = random.uniform(dtype, {2, n}, -3, 3);
      std::vector<double> exact = x.values();
      double totals[2] = {};
      for (int64_t i = 0; i < 2 * n; ++i) totals[i / n] += exact[i] = std::exp(exact[i]);
      for (int64_t i = 0; i < 2 * n; ++i) exact[i] /= totals[i / n];
      Outputs out(dtype, 2 * n);
      softmax(context_, x, out.next(x.shape()));
      ASSERT_TRUE(out.holds(exact, 0, 4e-6 + unit_roundoff(dtype)))
          << n << " of " << name_of(dtype);
    }
  }
}

// Squares of 16 bytes a side are transposed in registers, and a few rows or columns are woven.
TEST_P(ElementwiseSizes, Transposes) {
  Random random(3);
  for (const DType dtype : {DType::int8, DType::int16, DType::int32, DType::int64}) {
    const Array values = whole_numbers(random, dtype, {33 * 33, 1}, 100);
    Outputs out(dtype, values.elements());
    for (const int64_t rows : sizes(1, 9, {16, 32})) {
      for (const int64_t columns : sizes(1, 9, {16, 32})) {
        const int64_t count = rows * columns, first = values.elements() - count;
        std::vector<double> exact(count);
        for (int64_t i = 0; i < count; ++i)
          exact[i] = values.get(first + i % rows * columns + i / rows);
        copy(context_, {last_rows(values, count).data(), dtype, {columns, rows}, {1, columns}},
             out.next(Dims{columns, rows}));
        ASSERT_TRUE(out.holds(exact)) << rows << " x " << columns << " of " << name_of(dtype);
      }
    }
  }
}

}  // namespace
}  // namespace opsmith::test
