#include "opsmith/size.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "graph/arena.h"
#include "graph/slot.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

/// A random expression, and its value by plain arithmetic where a is 7 and b is 12.
std::pair<Size, int64_t> random_size(Random& random, int depth) {
  if (depth == 0) {
    const int64_t number = random.integer(-6, 6);
    return random.pick<std::pair<Size, int64_t>>(
        {{Size::symbol("a"), 7}, {Size::symbol("b"), 12}, {number, number}});
  }
  const auto [x, m] = random_size(random, depth - 1);
  const auto [y, n] = random_size(random, static_cast<int>(random.integer(0, depth - 1)));
  switch (random.integer(0, n == 0 ? 4 : 6)) {
    case 0:
      return {x + y, m + n};
    case 1:
      return {x - y, m - n};
    case 2:
      return {x * y, m * n};
    case 3:
      return {min(x, y), std::min(m, n)};
    case 4:
      return {max(x, y), std::max(m, n)};
    default:
      return {x / y,
              static_cast<int64_t>(std::floor(static_cast<double>(m) / static_cast<double>(n)))};
  }
}

TEST(Sizes, AlgebraKeepsTheValueAndTextGivesTheSizeBack) {
  Random random(1);
  for (int trial = 0; trial < 3000; ++trial) {
    const auto [size, value] = random_size(random, 1 + trial % 4);
    ASSERT_EQ(size.evaluate([](std::string_view name) { return name == "a" ? 7 : 12; }), value)
        << size.text();
    ASSERT_EQ(Size::parse(size.text()).text(), size.text());
  }
}

TEST(Sizes, WhatIsEqualByAlgebraComparesEqual) {
  const Size a = Size::symbol("a"), b = Size::symbol("b");
  EXPECT_EQ((a + b) * (a - b), a * a - b * b);
  EXPECT_EQ(a * b * 384 / (b * 12), 32 * a);
  EXPECT_EQ(((a - 1) / 2 + 1 - 1) / 2 + 1, (a + 3) / 4);
  EXPECT_FALSE(a / 2 * 2 == a);
}

TEST(Sizes, BadOnesAreRefused) {
  EXPECT_REFUSED(Size::parse("a +"), "cannot be read");
  EXPECT_REFUSED(Size::parse("a//0"), "divided by 0");
  EXPECT_REFUSED(Size::parse("4294967296*4294967296"), "overflows");
  EXPECT_REFUSED(Size::parse("99999999999999999999"), "neither an int64");
  EXPECT_REFUSED(Size::parse(std::string(100000, '(')), "too long");
}

TEST(Arena, WhatIsNeededTogetherLiesApartAndTheRestShares) {
  Random random(2);
  for (const int64_t longest : {3, 400}) {
    std::vector<graph::Lifetime> all;
    for (int64_t i = 0; i < 400; ++i)
      all.push_back({random.integer(0, 5000), i, i + random.integer(0, longest)});
    const int64_t total = graph::place_in_arena(all);
    EXPECT_LT(total, (longest + 2) * 5064);
    for (const graph::Lifetime& a : all) {
      ASSERT_LE(a.offset + a.bytes, total);
      for (const graph::Lifetime& b : all) {
        if (b.first > a.first && b.first <= a.last && a.bytes > 0 && b.bytes > 0) {
          ASSERT_TRUE(a.offset + a.bytes <= b.offset || b.offset + b.bytes <= a.offset);
        }
      }
    }
  }
}

TEST(Slots, AReshapedViewHasTheSameElementsInTheSameOrder) {
  const auto offset_of = [](const graph::Slot& slot, int64_t number) {
    int64_t offset = 0;
    for (int axis = slot.rank(); axis-- > 0; number /= slot.shape()[axis])
      offset += number % slot.shape()[axis] * slot.layout.stride(axis);
    return offset;
  };
  const graph::Slot whole{{nullptr, DType::float32, {4, 1, 6, 6}}};
  int views = 0;
  for (const graph::Slot& slot : {whole.sliced(3, 1, 3), whole.sliced(3, 0, 3, 2),
                                  whole.permuted({2, 3, 1, 0}).sliced(0, 0, 3),
                                  whole.sliced(2, 0, 1).sliced(3, 0, 3).expanded({4, 1, 6, 3})}) {
    for (const Dims& shape :
         {Dims{72}, {24, 3}, {4, 18}, {2, 2, 2, 3, 3}, {18, 1, 4}, {8, 9}, {3, 24}}) {
      const auto view = slot.reshaped(shape);
      views += view ? 1 : 0;
      for (int64_t i = 0; view && i < 72; ++i) ASSERT_EQ(offset_of(*view, i), offset_of(slot, i));
    }
  }
  EXPECT_EQ(views, 11);
}

}  // namespace
}  // namespace opsmith::test
