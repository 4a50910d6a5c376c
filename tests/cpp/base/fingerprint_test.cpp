#include "ops/common/fingerprint.h"

#include <set>

#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Fingerprint);

TEST_P(Fingerprint, NoticesAnyOneBitAndAnyTwoSigns) {
  const SerialContext context(GetParam());
  for (const int64_t bytes : {1, 3, 64, 530, 1031}) {
    const Array array(DType::uint8, std::vector<int>(bytes));
    auto* data = static_cast<uint8_t*>(array.data());
    std::set<uint64_t> seen;
    const auto is_new = [&] {
      return seen.insert(fingerprint_of(context, std::vector<ConstView>{array})).second;
    };
    ASSERT_TRUE(is_new());
    ASSERT_FALSE(is_new());
    for (int64_t bit = 0; bit < 8 * bytes; ++bit) {
      data[bit / 8] ^= 1 << bit % 8;
      ASSERT_TRUE(is_new()) << bytes << " bytes, bit " << bit;
      for (int64_t other = bit / 8 + 4; bit % 32 == 31 && other < bytes; other += 4) {
        data[other] ^= 0x80;
        ASSERT_TRUE(is_new()) << bytes << " bytes, bit " << bit << " and byte " << other;
        data[other] ^= 0x80;
      }
      data[bit / 8] ^= 1 << bit % 8;
    }
  }
}

TEST_P(Fingerprint, NoticesExchangedPiecesAndAnotherLayout) {
  const SerialContext context(GetParam());
  Random random(1);
  const Array array = random.uniform(DType::float32, {4, 1 << 15});
  const auto of = [&](const ConstView& view) { return fingerprint_of(context, {&view, 1}); };
  const uint64_t before = of(array);
  EXPECT_NE(of({array.data(), DType::float32, {1 << 15, 4}, {1, 1 << 15}}), before);
  auto* data = static_cast<float*>(array.data());
  std::swap_ranges(data, data + (1 << 15), data + (1 << 15));
  EXPECT_NE(of(array), before);
}

}  // namespace
}  // namespace opsmith::test
