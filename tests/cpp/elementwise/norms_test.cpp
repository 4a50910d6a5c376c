#include <cmath>
#include <vector>

#include "opsmith/elementwise.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Norms);

TEST_P(Norms, MatchTheDefinitionOnAnyThreads) {
  Random random(1);
  for (int trial = 0; trial < 45; ++trial) {
    const auto kind = static_cast<Norm>(trial % 3);
    const DType dtype = random.float_dtype();
    const int64_t groups = kind == Norm::group ? random.integer(1, 3) : 1;
    const int64_t width = random.integer(1, 45), channels = groups * width;
    const int64_t pixels = random.integer(1, trial < 6 ? 600 : 7);
    const Array x = random.uniform(dtype, {2, pixels, channels}, 2, 4), out = x.clone(),
                again = x.clone();
    const Array weight = random.uniform(random.float_dtype(), {channels}),
                bias = random.uniform(dtype, {channels});
    const Array residual = random.one_in(2) ? random.uniform(dtype, x.shape()) : Array();
    const Array sum = residual.present() ? residual.clone() : Array();
    normalize(BackwardsContext(5, GetParam()), kind, x, again,
              {weight, bias, residual, {}, 0.01F, groups});
    // Both results overwrite the operands.
    normalize(context_, kind, out, out, {weight, bias, sum, sum, 0.01F, groups});
    ASSERT_TRUE(out.same_bits(again));

    const auto given = [&](int64_t i) {
      return x.get(i) + (residual.present() ? residual.get(i) : 0);
    };
    const int64_t each = kind == Norm::group ? pixels * width : width;
    const auto set_of = [&](int64_t i) {
      return kind == Norm::group ? i / (pixels * channels) * groups + i % channels / width
                                 : i / width;
    };
    std::vector<double> means(x.elements() / each), squares(means.size());
    for (int64_t i = 0; kind != Norm::rms && i < x.elements(); ++i)
      means[set_of(i)] += given(i) / static_cast<double>(each);
    for (int64_t i = 0; i < x.elements(); ++i)
      squares[set_of(i)] += std::pow(given(i) - means[set_of(i)], 2) / static_cast<double>(each);
    for (int64_t i = 0; i < x.elements(); ++i) {
      const double plain = (given(i) - means[set_of(i)]) / std::sqrt(squares[set_of(i)] + 0.01F);
      ASSERT_NEAR(out.get(i), plain * weight.get(i % channels) + bias.get(i % channels),
                  4 * unit_roundoff(dtype) + 1e-5);
      if (sum.present()) {
        ASSERT_NEAR(sum.get(i), given(i), 5 * unit_roundoff(dtype));
      }
    }
  }
}

TEST_P(Norms, PowersAreWithinOneUlp) {
  Random random(2);
  const Array a = random.uniform(DType::float32, {999}, 0, 50),
              b = random.uniform(DType::float32, {999}, -20, 20);
  const Array out = a.clone();
  binary(context_, Binary::pow, a, b, out);
  for (int64_t i = 0; i < 999; ++i) {
    const double exact = std::pow(a.get(i), b.get(i));
    ASSERT_NEAR(out.get(i), exact, exact * 0x1p-23 + 1e-37);
  }
}

TEST_P(Norms, GatherChecksEveryIndexBeforeItWrites) {
  Random random(3);
  const Array x = random.uniform(DType::float16, {5, 3}), out(DType::float16, {4, 3});
  const Array ids(DType::int32, std::vector{4, 0, 4, 5}), untouched = out.clone();
  const ConstView rows(ids.data(), DType::int32, {4, 1});
  EXPECT_REFUSED(gather(context_, x, 0, rows, out), "index number 3 is 5, but there are 5");
  EXPECT_TRUE(out.same_bits(untouched));
  ids.set(3, 1);
  gather(context_, x, 0, rows, out);
  for (int64_t i = 0; i < 12; ++i)
    EXPECT_EQ(out.get(i), x.get(ids.as<int32_t>()[i / 3] * int64_t{3} + i % 3));
}

}  // namespace
}  // namespace opsmith::test
