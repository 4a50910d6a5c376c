#include "base/half.h"

#include <cmath>

#include "support/testing.h"

namespace opsmith::test {
namespace {

template <class T>
void check_every_code(int mantissa_bits, int bias) {
  const auto value_of = [&](int code) {
    const int exponent = code >> mantissa_bits;
    const int mantissa = code & ((1 << mantissa_bits) - 1);
    return std::ldexp(exponent > 0 ? mantissa + (1 << mantissa_bits) : mantissa,
                      std::max(exponent, 1) - bias - mantissa_bits);
  };
  const auto nearest = [](float x) { return from_float<T>(x).bits; };
  const auto truncated = [](float x) { return from_float<T, Rounding::toward_zero>(x).bits; };
  const int infinity = (2 * bias + 1) << mantissa_bits;
  for (int code = 0; code < infinity; ++code) {
    const auto value = static_cast<float>(value_of(code));
    const auto tie = static_cast<float>((value_of(code) + value_of(code + 1)) / 2);
    ASSERT_EQ(to_float(T{static_cast<uint16_t>(code)}), value);
    ASSERT_EQ(nearest(-value), code | 0x8000);
    ASSERT_EQ(nearest(tie), code + code % 2);
    ASSERT_EQ(nearest(std::nextafter(tie, 0.0F)), code);
    ASSERT_EQ(nearest(std::nextafter(tie, INFINITY)), code + 1);
    ASSERT_EQ(truncated(std::nextafter(tie, INFINITY)), code);
  }
  EXPECT_EQ(nearest(INFINITY), infinity);
  EXPECT_EQ(truncated(INFINITY), infinity);
  EXPECT_EQ(truncated(3.4e38F), infinity - 1);
  for (const uint32_t nan : {0x7f800001U, 0x7fc00000U, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(to_float(from_float<T>(float_from_bits(nan)))));
  }
}

TEST(Half, Float16RoundsEveryCodeCorrectly) { check_every_code<Float16>(10, 15); }
TEST(Half, BFloat16RoundsEveryCodeCorrectly) { check_every_code<BFloat16>(7, 127); }

}  // namespace
}  // namespace opsmith::test
