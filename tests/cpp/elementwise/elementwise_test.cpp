#include "opsmith/elementwise.h"

#include <bit>

#include "support/images.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Elementwise);

struct Function {
  Unary function;
  double (*exact)(double);
  double ulp;  ///< As docs/conv.md states it.
};

double hard(double x) { return std::clamp(x + 3, 0.0, 6.0) / 6; }

const Function functions[] = {
    {Unary::abs, [](double x) { return std::abs(x); }, 0},
    {Unary::neg, [](double x) { return -x; }, 0},
    {Unary::square, [](double x) { return x * x; }, 0.5},
    {Unary::sqrt, [](double x) { return std::sqrt(x); }, 0.5},
    {Unary::rsqrt, [](double x) { return 1 / std::sqrt(x); }, 1.5},
    {Unary::clamp, [](double x) { return std::clamp(x, -1.0, 2.0); }, 0},
    {Unary::relu, [](double x) { return std::max(x, 0.0); }, 0},
    {Unary::leaky_relu, [](double x) { return x < 0 ? x * 0.3F : x; }, 0.5},
    {Unary::elu, [](double x) { return x < 0 ? std::expm1(x) * 0.3F : x; }, 3},
    {Unary::hardsigmoid, hard, 2},
    {Unary::hardswish, [](double x) { return x * hard(x); }, 3},
    {Unary::sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }, 3},
    {Unary::silu, [](double x) { return x / (1 + std::exp(-x)); }, 4},
    {Unary::tanh, [](double x) { return std::tanh(x); }, 3},
    {Unary::round, [](double x) { return std::nearbyint(x); }, 0},
    {Unary::trunc, [](double x) { return std::trunc(x); }, 0},
    {Unary::ceil, [](double x) { return std::ceil(x); }, 0},
    {Unary::floor, [](double x) { return std::floor(x); }, 0},
    {Unary::exp, [](double x) { return std::exp(x); }, 2},
    {Unary::log, [](double x) { return std::log(x); }, 2},
    {Unary::erf, [](double x) { return std::erf(x); }, 2},
};
constexpr UnaryOptions options{{-1, 2}, 0.3F};

TEST_P(Elementwise, UnaryErrorsAreWithinTheStatedUlp) {
  // Densely where the functions bend, and sparsely over every exponent.
  std::vector<float> x;
  for (uint32_t bits = 0x00800000; bits < 0x5f000000;
       bits += bits > 0x3d000000 && bits < 0x42ae0000 ? 2503 : 200003) {
    x.push_back(std::bit_cast<float>(bits));
    x.push_back(-x.back());
  }
  x.insert(x.end(), {0.5F, 1.5F, -2.5F, 8388607.5F});
  std::vector<float> out(x.size());
  for (const auto& [function, exact, ulp] : functions) {
    unary(context_, function, ConstView(x), View(out), options);
    double worst = 0;
    for (size_t i = 0; i < x.size(); ++i) {
      const double wanted = exact(x[i]);
      ASSERT_EQ(std::isnan(out[i]), std::isnan(wanted));
      if (std::isnan(wanted) || out[i] == static_cast<float>(wanted)) continue;
      // Armv7's NEON also drops a subnormal term of a sum, as in the erf of the smallest floats.
      const bool flushed = (x[i] < -87 && std::abs(out[i] - wanted) < 1e-35) ||
                           (is_armv7_neon(GetParam()) && std::abs(out[i] - wanted) <= 0x1p-126);
      if (!flushed)
        worst = std::max(
            worst, std::ldexp(std::abs(out[i] - wanted), 23 - std::max(std::ilogb(wanted), -126)));
    }
    EXPECT_LE(worst, ulp) << "function " << static_cast<int>(function);
  }
}

TEST_P(Elementwise, UnaryInEveryType) {
  Random random(1);
  for (const auto& [function, exact, ulp] : functions) {
    const bool takes_negatives = !std::isnan(exact(-1));
    for (int trial = 0; trial < 12 && takes_negatives; ++trial) {
      const Dims shape{random.integer(1, 200)};
      const Reals x(random, any_real_dtype(random), shape), out(random, x.array.dtype(), shape);
      unary(context_, function, x.view(), out.view(), options);
      for (int64_t i = 0; i < shape[0]; ++i)
        ASSERT_TRUE(out.holds(i, exact(static_cast<float>(x[i]))));
    }
  }
}

TEST_P(Elementwise, BinaryBroadcastsAndConverts) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t size) {
    const int64_t rows = random.integer(1, 3), columns = std::min<int64_t>(size, 20000) + 1;
    const Dims shape{rows, columns},
        other{random.pick({int64_t{1}, rows}), random.pick({int64_t{1}, columns})};
    const DType dtype = any_real_dtype(random);
    const Reals a(random, dtype, shape), b(random, dtype, other), out(random, dtype, shape);
    const auto check = [&](const Reals& result, double (*exact)(double, double)) {
      for (int64_t i = 0; i < shape.product(); i += 1 + i / 256)
        ASSERT_TRUE(result.holds(
            i, exact(a[i], b[i / columns % other[0] * other[1] + i % columns % other[1]])));
    };
    binary(context, Binary::sub, b.view(), a.view(), out.view(), {.max = 3});
    check(out, [](double x, double y) { return std::min(y - x, 3.0); });
    binary(context, Binary::maximum, a.view(), b.view(), out.view());
    check(out, [](double x, double y) { return std::max(x, y); });
    binary(context, Binary::prelu, a.view(), b.view(), out.view());
    check(out, [](double x, double y) { return x < 0 ? x * y : x; });
    multiply_add(context, a.view(), b.view(), b.view(), out.view());
    check(out, [](double x, double y) { return x * y + y; });
    const Reals converted(random, any_real_dtype(random), shape);
    convert(context, a.view(), converted.view());
    check(converted, [](double x, double) { return x; });
  });
}

TEST_P(Elementwise, ReductionsAndSoftmaxAlongEitherAxis) {
  Random random(2);
  for (int trial = 0; trial < 40; ++trial) {
    const Dims shape{random.pick({1, 3, 300}), random.pick({1, 17, 70, trial == 0 ? 5000 : 2})};
    const int axis = trial % 2 == 0 ? 1 : 0;
    Dims reduced = shape;
    reduced[axis] = 1;
    const DType dtype = any_real_dtype(random);
    const Reals x(random, dtype, shape), soft(random, dtype, shape);
    const Reals mean(random, dtype, reduced), min(random, dtype, reduced),
        max(random, dtype, reduced);
    reduce(context_, Reduction::mean, x.view(), mean.view());
    reduce_range(context_, x.view(), min.view(), max.view());
    softmax(context_, x.view(), soft.view(), axis);
    for (int64_t line = 0; line < reduced.product(); ++line) {
      const auto at = [&](int64_t i) {
        return axis == 0 ? i * shape[1] + line : line * shape[1] + i;
      };
      double sum = 0, least = 9, greatest = -9, total = 0;
      for (int64_t i = 0; i < shape[axis]; ++i) {
        sum += x[at(i)];
        least = std::min(least, x[at(i)]);
        greatest = std::max(greatest, x[at(i)]);
        total += std::exp(x[at(i)]);
      }
      ASSERT_TRUE(mean.holds(line, sum / static_cast<double>(shape[axis])));
      ASSERT_TRUE(min.holds(line, least));
      ASSERT_TRUE(max.holds(line, greatest));
      for (int64_t i = 0; i < shape[axis]; ++i)
        ASSERT_TRUE(soft.holds(at(i), std::exp(x[at(i)]) / total, 6e-8));
    }
  }
}

TEST_P(Elementwise, TablesAndComplexProducts) {
  Random random(3);
  for (const int64_t count : {1, 15, 64, 601}) {
    const Array bytes = random.uniform(DType::uint8, {count}, 0, 255),
                table = random.uniform(DType::int8, {256}, -128, 127);
    const Array found(DType::int8, {count});
    look_up(context_, bytes, table, found);
    const DType dtype = random.float_dtype();
    const Reals a(random, dtype, {count, 2}), b(random, dtype, {count, 2}),
        out(random, dtype, {count, 2});
    complex_multiply(context_, a.array, b.array, out.array);
    for (int64_t i = 0; i < count; ++i) {
      ASSERT_EQ(found.get(i), table.get(static_cast<int64_t>(bytes.get(i))));
      ASSERT_TRUE(out.holds(2 * i, a[2 * i] * b[2 * i] - a[2 * i + 1] * b[2 * i + 1]));
      ASSERT_TRUE(out.holds(2 * i + 1, a[2 * i] * b[2 * i + 1] + a[2 * i + 1] * b[2 * i]));
    }
  }
}

TEST(Movement, TransposesElementsOfAnySize) {
  Random random(4);
  for (const int64_t bytes : {1, 2, 3, 4, 8, 12, 33}) {
    const int64_t planes = 3, rows = random.integer(1, 150), columns = random.integer(1, 150);
    const Array x = random.uniform(DType::uint8, {planes, rows, columns, bytes}, 0, 255);
    const Array out(DType::uint8, {planes, columns, rows, bytes});
    transpose(OpenMpContext(2), x, std::vector<int64_t>{0, -2, 1, 3}, out);
    for (int64_t i = 0; i < x.elements(); ++i) {
      const int64_t pixel = i / bytes, plane = pixel / (rows * columns);
      ASSERT_EQ(
          out.get(((plane * columns + pixel % columns) * rows + pixel / columns % rows) * bytes +
                  i % bytes),
          x.get(i));
    }
  }
}

TEST(Movement, InterleavesAndSeparatesAFewRows) {
  Random random(5);
  for (int trial = 0; trial < 200; ++trial) {
    const DType dtype = std::array{DType::int8, DType::int16, DType::int32}[trial % 3];
    const int64_t planes = random.integer(1, 3), rows = random.integer(2, 5);
    const int64_t length = random.integer(1, trial % 20 == 0 ? 20'000 : 40);
    const Array x = random.uniform(dtype, {planes, rows, length}, -128, 127);
    const Array woven(dtype, {planes, length, rows}), back(dtype, x.shape());
    const std::vector<int64_t> order{0, 2, 1};
    transpose(OpenMpContext(3), x, order, woven);
    transpose(OpenMpContext(3), woven, order, back);
    for (int64_t i = 0; i < x.elements(); ++i)
      ASSERT_EQ(woven.get((i / (rows * length) * length + i % length) * rows + i / length % rows),
                x.get(i));
    ASSERT_TRUE(back.same_bits(x));
  }
}

}  // namespace
}  // namespace opsmith::test
