#include <cstring>

#include "kernels/random/threefry.h"
#include "ops/random/recurrences.h"
#include "opsmith/random.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Draw);

using enum RandomEngine;
constexpr RandomEngine engines[] = {philox,       threefry2x32, threefry2x64, threefry4x32,
                                    threefry4x64, xorwow,       mrg32k3a,     mt19937};

template <class Word = uint32_t>
std::vector<Word> words_of(const Context& context, const RandomStream& from, int64_t count) {
  std::vector<Word> words(count);
  draw(context, from, RandomBits{},
       {words.data(), sizeof(Word) == 4 ? DType::int32 : DType::int64, {count}});
  return words;
}

// Random123's known answers. The counter is the offset in blocks, and then the subsequence.
TEST_P(Draw, CountingEnginesGiveTheKnownAnswers) {
  using Words = std::vector<uint32_t>;
  using Longs = std::vector<uint64_t>;
  EXPECT_EQ(words_of(context_, {0, 0, 0, philox}, 4),
            (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(words_of(context_, {0, 0, 0, threefry2x32}, 2), (Words{0x6b200159, 0x99ba4efe}));
  EXPECT_EQ(words_of(context_, {0, 0, 0, threefry4x32}, 4),
            (Words{0x9c6ca96a, 0xe17eae66, 0xfc10ecd4, 0x5256a7d8}));
  EXPECT_EQ(words_of<uint64_t>(context_, {0, 0, 0, threefry2x64}, 2),
            (Longs{0xc2b6e3a8c2c69865, 0x6f81ed42f350084d}));
  EXPECT_EQ(
      words_of<uint64_t>(context_, {0, 0, 0, threefry4x64}, 4),
      (Longs{0x09218ebde6c85537, 0x55941f5266d86105, 0x4bd25e16282434dc, 0xee29ec846bd2e40b}));

  uint32_t x[] = {5, 7, 0x89abcdef, 0x01234567};
  threefry(x, {3, 9, 0, 0});
  EXPECT_EQ(words_of(context_, {0x900000003, 0x0123456789abcdef, 4 * 0x700000005, threefry4x32}, 4),
            Words(x, x + 4));
}

TEST(Engines, GiveTheKnownAnswersFromWholeStates) {
  uint32_t two[] = {0x243f6a88, 0x85a308d3},
           four[] = {0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344};
  uint64_t longs[] = {0x243f6a8885a308d3, 0x13198a2e03707344};
  threefry(two, {0x13198a2e, 0x03707344});
  threefry(four, {0xa4093822, 0x299f31d0, 0x082efa98, 0xec4e6c89});
  threefry(longs, {0xa4093822299f31d0, 0x082efa98ec4e6c89});
  EXPECT_EQ(std::to_array(two), (std::array{0xc4923a9cU, 0x483df7a0U}));
  EXPECT_EQ(std::to_array(four), (std::array{0x59cd1dbbU, 0xb8879579U, 0x86b5d00cU, 0xac8b6d84U}));
  EXPECT_EQ(std::to_array(longs),
            (std::array<uint64_t, 2>{0x263c7d30bb0f0af1, 0x56be8361d3311526}));

  std::array<uint32_t, 3> words{};
  ops::random::Xorwow({123456789, 362436069, 521288629, 88675123, 5783321}, 6615241)
      .fill(3, words.data());
  EXPECT_EQ(words, (std::array{246875399U, 3690007200U, 1264581005U}));
  ops::random::Mrg32k3a({12345, 12345, 12345}, {12345, 12345, 12345}).fill(3, words.data());
  EXPECT_EQ(words, (std::array{545508589U, 1368065410U, 1327943761U}));
}

TEST_P(Draw, Mt19937IsTheStandardLibrarys) {
  std::mt19937 peer(99);
  for (const uint32_t word : words_of(context_, {99, 0, 0, mt19937}, 3000)) ASSERT_EQ(word, peer());
}

TEST_P(Draw, AnElementDependsOnlyOnItsPlace) {
  Random random(1);
  const Array weights = random.uniform(DType::float32, {9}, 0, 1);
  const Distribution distributions[] = {RandomBits{},     Uniform{-1, 2}, Normal{1, 2},
                                        LogNormal{},      Bernoulli{0.3}, Poisson{9},
                                        Discrete{weights}};
  for (const RandomEngine engine : engines) {
    for (const Distribution& distribution : distributions) {
      const DType dtype = random.pick({DType::float32, DType::float64, DType::float16});
      const int64_t count = random.one_in(6) ? 70001 : random.integer(20, 3000),
                    skipped = 2 * random.integer(1, 5);
      // Across the carry into the counter's second word.
      const uint64_t offset =
          (engine == mt19937 ? 500 : (uint64_t{1} << 34) - 300) + random.integer(0, 3);
      RandomStream from{77, engine == threefry2x32 || engine == mt19937 ? 0U : 3U, offset, engine};
      const Array whole(dtype, Dims{count}), again(dtype, Dims{count}),
          rest(dtype, Dims{count - skipped});
      const uint64_t next = draw(SerialContext(Isa::scalar), from, distribution, whole);
      ASSERT_EQ(draw(BackwardsContext(5, GetParam()), from, distribution, again), next);
      ASSERT_TRUE(whole.same_bits(again));

      const size_t kind = distribution.index();
      const bool one_word =
          kind == 4 || (kind == 1 && engine == mrg32k3a && dtype == DType::float64);
      const int64_t bytes = one_word   ? 4
                            : kind > 4 ? 8
                            : kind > 1 ? std::max<int64_t>(size_of(dtype), 4)
                                       : size_of(dtype);
      const int64_t odd = bytes >= 4 ? random.integer(0, 1) : 0;
      from.offset += (skipped - odd) * bytes / 4;
      draw(context_, from, distribution, rest);
      ASSERT_EQ(std::memcmp(rest.data(), whole.as<std::byte>() + (skipped - odd) * size_of(dtype),
                            rest.bytes()),
                0);
    }
  }
}

}  // namespace
}  // namespace opsmith::test
