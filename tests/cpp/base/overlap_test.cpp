#include "base/overlap.h"

#include <array>
#include <bitset>
#include <random>

#include "opsmith/audio.h"
#include "opsmith/kv_cache.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

constexpr int64_t memory_bytes = 2048;

TEST(Overlap, AgreesWithMarkingEveryByte) {
  std::array<std::byte, memory_bytes> memory{};
  std::mt19937 engine(1);
  const auto between = [&](int64_t low, int64_t high) {
    return std::uniform_int_distribution(low, high)(engine);
  };
  const auto random_view = [&](std::bitset<memory_bytes>& marked) {
    const DType dtype = std::array{DType::int8, DType::int16, DType::int32}[between(0, 2)];
    const int64_t start = memory_bytes / 2 + between(-40, 40), size = size_of(dtype);
    const Dims shape{between(0, 4), between(1, 4), between(1, 3)};
    const Dims strides{between(-20, 20), between(-12, 12), between(-3, 3)};
    for (int64_t i = 0; i < shape.product(); ++i) {
      const int64_t element = i / shape[2] / shape[1] * strides[0] +
                              i / shape[2] % shape[1] * strides[1] + i % shape[2] * strides[2];
      for (int64_t byte = 0; byte < size; ++byte) marked.set(start + element * size + byte);
    }
    return ConstView(memory.data() + start, dtype, shape, strides);
  };
  int overlapping = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    std::bitset<memory_bytes> of_a, of_b;
    const ConstView a = random_view(of_a), b = random_view(of_b);
    ASSERT_EQ(overlap(a, b), (of_a & of_b).any()) << "trial " << trial;
    overlapping += overlap(a, b) ? 1 : 0;
  }
  EXPECT_GT(overlapping, 500);
}

TEST(Overlap, OperatorsRefuseASourceInsideTheirDestination) {
  const SerialContext context;
  std::array<float, 16> cache{};
  std::array<int64_t, 1> slots{1};
  std::array<float, 2> token{};
  // The two caches interleave.
  const View keys(cache.data(), DType::float32, {4, 1, 1, 2}, {4, 2, 2, 1});
  const View values(cache.data() + 2, DType::float32, keys.shape(), keys.strides());
  const ConstView apart(token.data(), {1, 1, 2}), inside(cache.data() + 6, {1, 1, 2});
  write_kv_cache(context, apart, apart, keys, values, slots);
  EXPECT_REFUSED(write_kv_cache(context, inside, apart, keys, values, slots),
                 "value_cache must not overlap keys");
  EXPECT_REFUSED(write_kv_cache(context, apart, apart, keys, keys, slots),
                 "key_cache must not overlap value_cache");

  std::array<int16_t, 10> sound{};
  EXPECT_REFUSED(
      fixed_point_rfft(context, ConstView(sound.data(), {1, 8}), View(sound.data(), {1, 5, 2})),
      "bins must not overlap samples");
}

}  // namespace
}  // namespace opsmith::test
