#include "opsmith/collective.h"

#include <unistd.h>

#include <atomic>
#include <cmath>
#include <numeric>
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

TEST_P(Collective, AllToAllTakesAnySizesThatBothEndsAgreeOn) {
  for (uint64_t seed = 0; seed < 9; ++seed) {
    Random random(seed);
    const int size = seed == 8 ? 2 : static_cast<int>(random.integer(1, 5));
    // The last is too large for any cache, and its ends are not aligned.
    const int64_t most = seed < 6 ? 50 : seed < 8 ? 300'000 : 9'000'001;
    std::vector<Array> parts(size_t{1} * size * size);
    for (Array& part : parts) {
      if (seed < 8 && random.one_in(4)) continue;
      part = Array(DType::int16, {random.integer(seed == 8 ? most : 0, most)});
      std::iota(part.as<uint16_t>(), part.as<uint16_t>() + part.elements(), random.integer(0, 999));
    }
    on_ranks(size, [&](Communicator& communicator) {
      const int rank = communicator.rank();
      std::vector<ConstView> inputs;
      std::vector<Array> arrived;
      for (int other = 0; other < size; ++other) {
        inputs.push_back(parts[rank * size + other]);
        arrived.emplace_back(DType::int16, Dims{parts[other * size + rank].elements()});
      }
      const BackwardsContext context(rank + 1, GetParam());
      communicator.all_to_all(context, inputs, std::vector<View>(arrived.begin(), arrived.end()));
      communicator.barrier();
      for (int other = 0; other < size; ++other) {
        const Array& sent = parts[other * size + rank];
        EXPECT_TRUE(!sent.present() || arrived[other].same_bits(sent));
      }
    });
  }
}

TEST_P(Collective, AllRanksNoticeWhenTwoDisagreeOnAnAllToAll) {
  on_ranks(3, [&](Communicator& communicator) {
    const SerialContext context(GetParam());
    const Array part(DType::int32, std::vector{communicator.rank()});
    const Array all(DType::int32, std::vector{7, 7, 7});
    const std::vector<ConstView> inputs(3, part);
    std::vector<View> outputs;
    outputs.reserve(3);
    for (int from = 0; from < 3; ++from) outputs.emplace_back(all.as<int32_t>() + from, Dims{1});
    std::vector<View> lacking = outputs;
    if (communicator.rank() == 2) lacking[1] = {};
    EXPECT_REFUSED(communicator.all_to_all(context, inputs, lacking),
                   "rank 1 sends 4 bytes of int32 to rank 2, which expects 0");
    EXPECT_EQ(all.values(), std::vector<double>(3, 7));
    communicator.all_to_all(context, inputs, outputs);
    EXPECT_EQ(all.values(), (std::vector<double>{0, 1, 2}));
  });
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

TEST_P(Collective, AscendsLayoutsAreReadInCpp) {
  Random random(1);
  const int64_t m = 6, n = 10, k = 32;
  const Array x1 = random.uniform(DType::float32, {2, 3, k}), out(DType::float32, Dims{2, 3, n});
  // Neighbours along n share a byte, and each 16 steps of k have a scale.
  const Array x2 = random.uniform(DType::uint8, {k, n / 2}, 0, 256);
  const Array scales = random.uniform(DType::float32, {2, n});
  const MatmulAllReduceOptions options{
      .x2_format = NumberFormat::int4, .antiquant_scale = scales, .antiquant_group_size = 16};
  on_ranks(2, [&](Communicator& communicator) {
    const SerialContext context(GetParam());
    const Array own = out.clone();
    MatmulAllReduceOptions foreign = options;
    if (communicator.rank() == 1) foreign.dequant_scale = scales;
    EXPECT_REFUSED(communicator.matmul_all_reduce(context, x1, x2, own, foreign),
                   "dequant_scale does not apply");
    communicator.matmul_all_reduce(context, x1, x2, own, options);
    for (int64_t i = 0; i < m * n; ++i) {
      double sum = 0;
      for (int64_t l = 0, j = i % n; l < k; ++l) {
        const int code = x2.as<uint8_t>()[(l * n + j) / 2] >> (4 * (j % 2)) & 15;
        sum += x1.get(i / n * k + l) * ((code ^ 8) - 8) * scales.get(l / 16 * n + j);
      }
      ASSERT_NEAR(own.get(i), 2 * sum, 1e-4);
    }
  });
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

/// Runs out of memory in one of its parallel loops.
class FailingContext final : public Context {
 public:
  explicit FailingContext(int loops_before) : loops_left_(loops_before) {}
  int threads() const override { return 2; }
  void parallel_for(int count, FunctionRef<void(int)> body) const override {
    if (loops_left_-- == 0) throw std::bad_alloc();
    for (int i = 0; i < count; ++i) body(i);
  }

 private:
  mutable int loops_left_;
};

TEST(Communicator, AFailureMidwayReachesAllAndLeavesThemInStep) {
  // With three ranks, sums travel in a channel of their own.
  for (const int size : {2, 3}) {
    on_ranks(size, [&](Communicator& communicator) {
      const int rank = communicator.rank();
      const Array x(DType::float32, std::vector<double>(64 * 16, rank + 1)),
          weights(DType::float32, std::vector<double>(4096 * 16, 1));
      const Array input(DType::float32, std::vector<double>(6 << 17, rank + 1));
      const Array out(DType::float32, Dims{size * input.size(0)});
      const auto first = [&](const Dims& shape) { return View(out.as<float>(), shape); };
      const auto call = [&](int kind, const Context& context) {
        if (kind == 0) return communicator.all_reduce(context, input, first(input.shape()));
        if (kind == 1) return communicator.all_gather(context, input, out);
        communicator.linear_all_reduce(context, {ConstView(x.as<float>(), {64, 16})},
                                       {weights.as<float>(), {4096, 16}}, first({64, 4096}));
      };
      for (int trial = 0; trial < 12; ++trial) {
        const int kind = trial / 4, culprit = trial % size;
        if (rank == culprit) {
          EXPECT_THROW(call(kind, FailingContext(trial % 4)), std::bad_alloc);
        } else {
          EXPECT_REFUSED(call(kind, SerialContext()),
                         "rank " + std::to_string(culprit) + " failed midway");
        }
        // Failures follow one another directly, or a refusal, or a call that works.
        if (trial % 3 == 0) continue;
        if (trial % 3 == 1) communicator.refuse("no");
        call(0, SerialContext());
        const int total = size * (size + 1) / 2;
        EXPECT_EQ(
            std::count(out.as<float>(), out.as<float>() + input.size(0), static_cast<float>(total)),
            input.size(0));
      }
    });
  }
}

TEST(Communicator, AnInterruptedCallFailsOnTheLateRankToo) {
  const std::string name = "interrupted" + std::to_string(getpid());
  std::atomic<bool> interrupting = false, gave_up = false;
  const auto run = [&](int rank) {
    Communicator communicator(name, rank, 2, Communicator::Timeout(60),
                              [&] { return rank == 0 && interrupting; });
    const Array value(DType::int32, std::vector{rank + 1});
    if (rank == 0) interrupting = true;
    while (rank == 1 && !gave_up) std::this_thread::yield();
    EXPECT_REFUSED(communicator.all_reduce(SerialContext(), value, value),
                   "interrupted while waiting for rank 1");
    interrupting = false;
    gave_up = true;
    communicator.all_reduce(SerialContext(), value, value);
    EXPECT_EQ(value.get(0), 3);
  };
  const std::jthread late(run, 1);
  run(0);
  EXPECT_REFUSED(Communicator(name + "alone", 0, 2, Communicator::Timeout(60), [] { return true; }),
                 "interrupted");
}

}  // namespace
}  // namespace opsmith::test
