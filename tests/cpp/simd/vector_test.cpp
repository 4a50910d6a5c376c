// Each level's vector header against the portable one of the same width.

#include <cmath>

#include "base/arithmetic.h"
#include "probe.h"
#include "simd/portable.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Vector);

const VectorProbe& portable_probe(int64_t lanes) {
  if (lanes == 1) return ProbeOf<simd::Portable<1>>::table;
  if (lanes == 4) return ProbeOf<simd::Portable<4>>::table;
  return lanes == 8 ? ProbeOf<simd::Portable<8>>::table : ProbeOf<simd::Portable<16>>::table;
}

TEST_P(Vector, PartialLoadsReadOnlyTheirElements) {
  const VectorProbe& probe = vector_probe(GetParam());
  Random random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const int64_t count = random.integer(1, probe.lanes);
    const Array from = random.uniform(random.float_dtype(), {count});
    const Array to(DType::float32, Dims{probe.lanes});
    probe.load(from.dtype(), from.data(), count, to.as<float>());
    auto expected = from.values();
    expected.resize(probe.lanes, 0);
    ASSERT_EQ(to.values(), expected);
  }
}

TEST_P(Vector, StoresRoundLikeTheScalarCode) {
  const VectorProbe& probe = vector_probe(GetParam());
  Random random(2);
  std::vector<float> from(probe.lanes);
  for (int trial = 0; trial < 5000; ++trial) {
    for (float& value : from) {
      // Any exponent, with the low bits often on a tie. NaNs are quiet.
      auto bits = static_cast<uint32_t>(random.integer(0, 0xffffffff));
      bits &= random.pick({0xffffffffU, 0xfffff000U, 0xffff8000U, 0xff800000U});
      value = float_from_bits(std::isnan(float_from_bits(bits)) ? bits | 0x400000 : bits);
      if (std::isnan(value) && is_armv7_neon(GetParam())) value = float_from_bits(0x7fc00000);
    }
    const int64_t count = random.integer(1, probe.lanes);
    const Rounding rounding = random.pick({Rounding::nearest_even, Rounding::toward_zero});
    const Array actual(random.float_dtype(), Dims{count});
    const Array expected = actual.clone();
    probe.store(from.data(), count, rounding, actual.dtype(), actual.data());
    portable_probe(probe.lanes)
        .store(from.data(), count, rounding, actual.dtype(), expected.data());
    ASSERT_TRUE(actual.same_bits(expected)) << trial;
  }
}

TEST_P(Vector, CodesArePackedLowBitsFirstAndStayInBounds) {
  Random random(4);
  for (const int bits : {8, 4, 2}) {
    for (int64_t count = 1; count <= 40; ++count) {
      auto bytes = random.integers(divide_up(count * bits, 8), 255);
      const Array from(DType::uint8, bytes);
      const Array to(DType::uint8, from.shape());
      vector_probe(GetParam()).invert_codes(bits, from.as<uint8_t>(), count, to.as<uint8_t>());
      for (int64_t& byte : bytes) byte ^= 255;
      bytes.back() &= 255 >> (8 * std::ssize(bytes) - count * bits);
      ASSERT_HOLDS(to, bytes) << bits << " bits, " << count << " codes";
    }
  }
}

TEST_P(Vector, ArithmeticMatchesThePortableHeader) {
  const VectorProbe& probe = vector_probe(GetParam());
  Random random(3);
  // Small odd integers, so that neither fusing nor the order of a sum changes a result.
  std::vector<float> in(3 * probe.lanes);
  const auto run = [&](const VectorProbe& level) {
    std::vector<float> out(128 * probe.lanes);
    const float* a = in.data();
    out.resize(probe.lanes * level.compute(a, a + probe.lanes, a + 2 * probe.lanes, out.data()));
    std::vector<uint32_t> bits;
    for (const float value : out) bits.push_back(bits_of(value));
    return bits;
  };
  for (int trial = 0; trial < 200; ++trial) {
    for (float& value : in) value = static_cast<float>(2 * random.integer(-20, 20) + 1);
    ASSERT_EQ(run(probe), run(portable_probe(probe.lanes)));
  }
}

}  // namespace
}  // namespace opsmith::test
