#include "opsmith/collective.h"

#include <unistd.h>

#include <cmath>
#include <thread>

#include "support/testing.h"

namespace opsmith::test {
namespace {

OPSMITH_TEST_EACH_ISA(Collective);

void on_ranks(int size, FunctionRef<void(Communicator&)> body) {
  std::vector<std::jthread> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([=] {
      Communicator communicator("test" + std::to_string(getpid()), rank, size);
      body(communicator);
    });
  }
}

TEST_P(Collective, SumsInRankOrderAndRoundsOnce) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    Random random(seed);
    const int size = static_cast<int>(random.integer(1, 4));
    const int64_t part = seed < 10 ? random.integer(0, 150) : 70'001;
    const DType dtype = random.float_dtype();
    const Array expected(random.float_dtype(), {size * part});
    std::vector<Array> inputs(size);
    for (Array& input : inputs) input = random.uniform(dtype, {size * part});
    for (int64_t i = 0; i < size * part; ++i) {
      float sum = 0;
      for (const Array& input : inputs) sum += static_cast<float>(input.get(i));
      expected.set(i, sum);
    }
    on_ranks(size, [&](Communicator& communicator) {
      const BackwardsContext context(communicator.rank() + 1, GetParam());
      const Array whole(expected.dtype(), expected.shape()), joined = whole.clone();
      const Array share(expected.dtype(), {part});
      communicator.all_reduce(context, inputs[communicator.rank()], whole);
      communicator.reduce_scatter(context, inputs[communicator.rank()], share);
      communicator.all_gather(context, share, joined);
      EXPECT_TRUE(whole.values() == expected.values());
      EXPECT_TRUE(joined.same_bits(whole));
    });
  }
}

TEST_P(Collective, AFusedProductIsTheSumOfTheLocalOnes) {
  for (uint64_t seed = 0; seed < 8; ++seed) {
    Random shared(seed);
    const int64_t m = seed == 0 ? 260 : shared.integer(1, 9);
    const int64_t n = seed == 1 ? 17'000 : shared.integer(1, 400);
    const DType dtype = shared.float_dtype();
    on_ranks(static_cast<int>(shared.integer(2, 3)), [&](Communicator& communicator) {
      Random random(100 * seed + communicator.rank());
      const BackwardsContext context(communicator.rank() + 1, GetParam());
      const int64_t k = random.integer(0, 40);
      const Array x = random.uniform(DType::float32, {m, k});
      const Array weights = random.uniform(dtype, {n, k}), bias = random.uniform(dtype, {n});
      const Array residual = random.uniform(dtype, {m, n}), scales = random.uniform(dtype, {m});
      const LinearOptions options{.bias = bias, .residual = residual, .row_scales = scales};
      const Array local(DType::float32, {m, n}), expected(dtype, {m, n}), fused(dtype, {m, n});
      linear_unpacked(context, x, weights, local, options);
      communicator.all_reduce(context, local, expected);
      communicator.linear_all_reduce(context, {x}, weights, fused, options);
      EXPECT_TRUE(fused.same_bits(expected));

      // Twice rounded to three bits of mantissa, or to steps of an eighth.
      const Array steps(DType::float32, std::vector<double>(n, 0.125));
      for (const Compression& compression :
           {Compression{NumberFormat::fp8_e4m3}, Compression{NumberFormat::int8, steps, steps}}) {
        communicator.linear_all_reduce(context, {x}, weights, fused, options, compression);
        for (int64_t i = 0; i < m * n; ++i) ASSERT_NEAR(fused.get(i), expected.get(i), 1.5);
      }
    });
  }
}

TEST(Communicator, OutlivesADisagreementButNotALostRank) {
  on_ranks(2, [](Communicator& communicator) {
    const SerialContext context;
    const Array uneven(DType::int32, {communicator.rank() + 1});
    EXPECT_REFUSED(communicator.all_reduce(context, uneven, uneven), "the ranks disagree");
    const Array value(DType::int32, std::vector{communicator.rank() + 5});
    communicator.broadcast(context, value, 1);
    EXPECT_EQ(value.get(0), 6);
    if (communicator.rank() == 0) return;
    EXPECT_REFUSED(communicator.all_reduce(context, value, value), "rank 0 has died");
  });
}

}  // namespace
}  // namespace opsmith::test
