#include "kernels/random/philox.h"

#include <array>

#include "../simd/probe.h"
#include "simd/portable.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Philox);

using Block = std::array<uint32_t, 4>;

// The known answers published with Random123.
TEST_P(Philox, GivesTheKnownAnswersInEveryLane) {
  const VectorProbe& probe = vector_probe(GetParam());
  const auto expect = [&](const Block& counter, PhiloxKey key, const Block& answer) {
    std::vector<Block> out(probe.lanes);
    probe.philox_blocks(key, counter.data(), out[0].data());
    EXPECT_EQ(out, std::vector(probe.lanes, answer));
  };
  expect({0, 0, 0, 0}, {0, 0}, {0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8});
  expect({~0U, ~0U, ~0U, ~0U}, {~0U, ~0U}, {0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd});
  expect({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, {0xa4093822, 0x299f31d0},
         {0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1});
}

TEST(PhiloxSubsequences, AreAddressedByBlockAndSubsequence) {
  const PhiloxKey key{0xdeadbeef, 0xdeadbeef};
  std::vector<Block> out(9 + philox_group_limit);
  philox_subsequences<simd::Portable<4>>(
      key, [](int64_t i) { return i * 0x500000007; }, 3, 3, out[0].data());
  // What rocRAND's engine starts with, at its default seed.
  EXPECT_EQ(out[0], (Block{0xda5c487b, 0x89ca764f, 0x45d09968, 0x70458958}));
  for (uint32_t i = 0; i < 9; ++i) {
    Block expected;
    const Block counter{i % 3, 0, i / 3 * 7, i / 3 * 5};
    vector_probe(Isa::scalar).philox_blocks(key, counter.data(), expected.data());
    EXPECT_EQ(out[i], expected);
  }
}

}  // namespace
}  // namespace opsmith::test
