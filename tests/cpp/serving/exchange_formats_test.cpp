// Python's tests compare these with FBGEMM. Here every level must give the scalar level's bytes.

#include <cmath>

#include "kernels/serving/row_codecs.h"
#include "opsmith/quantize.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(ExchangeFormats);

TEST_P(ExchangeFormats, RoundTripsStayWithinHalfAStepAndMatchTheScalarLevel) {
  for_each_trial(GetParam(), [](Random& random, const Context& context, int64_t rows) {
    const int64_t width = rows > 100 ? 5 : random.integer(1, 80);
    const Array values = random.uniform(DType::float32, {rows, width}, -3, 5),
                back(DType::float32, values.shape());
    const auto check = [&](DType dtype, int64_t columns, const auto& encode, const auto& decode,
                           double absolute, double relative) {
      const Array codes(dtype, {rows, columns}), plain(dtype, codes.shape());
      encode(context, codes);
      encode(SerialContext(Isa::scalar), plain);
      ASSERT_TRUE(codes.same_bits(plain));
      decode(codes);
      for (int64_t i = 0; i < values.elements(); ++i)
        ASSERT_NEAR(back.get(i), values.get(i), absolute + relative * std::abs(values.get(i)));
    };
    check(
        DType::uint8, width + 8,
        [&](const Context& on, View out) { quantize_fused_8bit(on, values, out); },
        [&](ConstView codes) { dequantize_fused_8bit(context, codes, back); }, 4.01 / 255, 0);
    check(
        DType::bfloat16, width,
        [&](const Context& on, View out) { quantize_bfloat16(on, values, out); },
        [&](ConstView codes) { dequantize_bfloat16(context, codes, back); }, 0, 0x1p-8);
    check(
        DType::uint8, width,
        [&](const Context& on, View out) { quantize_hfp8(on, values, {4, 7}, 400, out); },
        [&](ConstView codes) { dequantize_hfp8(context, codes, {4, 7}, back); }, 0x1p-10, 0x1p-4);
  });
}

TEST_P(ExchangeFormats, AStreamedOutputHasTheSameBits) {
  Random random(1);
  const auto round = row_codec_kernels(GetParam()).round_half_away;
  // An array ends at a page, so its length decides how its start is aligned.
  for (const int64_t count : {0, 5, 1024, 3001}) {
    const Array values = random.uniform(DType::float32, {count});
    const Array streamed(DType::bfloat16, values.shape()), plain(DType::bfloat16, values.shape());
    round(values.as<float>(), count, streamed.as<BFloat16>(), true);
    round(values.as<float>(), count, plain.as<BFloat16>(), false);
    EXPECT_TRUE(streamed.same_bits(plain)) << count;
  }
}

}  // namespace
}  // namespace opsmith::test
