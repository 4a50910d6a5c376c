// Teams and locks on real threads. `make test-threads` runs this under ThreadSanitizer, which
// reports any of the plain reads and writes here that a team or a lock fails to order.

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "opsmith/elementwise.h"
#include "opsmith/error.h"
#include "opsmith/linear.h"
#include "opsmith/memory.h"
#include "runtime/range_lock.h"
#include "runtime/team.h"
#include "thread_context.h"

namespace opsmith {
namespace {

class Teams : public ::testing::TestWithParam<std::tuple<int, Arrival>> {
 protected:
  ThreadContext context_{std::get<0>(GetParam()), std::get<1>(GetParam())};
};
INSTANTIATE_TEST_SUITE_P(, Teams,
                         ::testing::Combine(::testing::Values(2, 5, 70),
                                            ::testing::Values(Arrival::together,
                                                              Arrival::one_at_a_time,
                                                              Arrival::staggered)));

TEST_P(Teams, APhaseSeesAllThatTheOneBeforeWrote) {
  std::mt19937 random(1);
  std::vector<std::vector<int>> runs(300);
  std::vector<int> workers;
  for (auto& phase : runs) {
    phase.resize(random() % 4 == 0 ? random() % 3 : random() % 150);
    workers.push_back(1 + static_cast<int>(random() % 80));
  }
  // A worker's own memory is touched by no other.
  std::vector<size_t> last_phase(context_.threads(), runs.size());
  run_team(context_, context_.threads(), [&](Member& member) {
    for (size_t phase = 0; phase < runs.size(); ++phase) {
      member.run_phase(
          workers[phase], std::ssize(runs[phase]), [&](int64_t task, int worker, bool first) {
            if (phase > 0) {
              EXPECT_EQ(std::ranges::count(runs[phase - 1], 1), std::ssize(runs[phase - 1]));
            }
            EXPECT_EQ(first, std::exchange(last_phase.at(worker), phase) != phase);
            ++runs[phase][task];
          });
    }
  });
  for (const auto& phase : runs) EXPECT_EQ(std::ranges::count(phase, 1), std::ssize(phase));
}

TEST_P(Teams, TheLowestFaultEndsTheRun) {
  std::atomic<int> later_tasks = 0;
  const auto phases = [&](Member& member) {
    member.run_phase(64, 50, [](int64_t, int, bool) {});
    member.run_phase(64, 200, [](int64_t task, int, bool) {
      if (task % 60 == 41) throw Error("task " + std::to_string(task));
    });
    member.run_phase(64, 200, [&](int64_t, int, bool) { ++later_tasks; });
  };
  try {
    run_team(context_, context_.threads(), phases);
    ADD_FAILURE() << "nothing was thrown";
  } catch (const Error& error) {
    EXPECT_STREQ(error.what(), "task 41");
  }
  EXPECT_EQ(later_tasks, 0);
}

TEST_P(Teams, LayersThatRunTogetherGiveOneThreadsBits) {
  constexpr int64_t m = 60, n = 128;
  std::vector<float> weights(n * n), x(m * n), hidden(m * n), out(m * n);
  std::mt19937 random(2);
  for (auto* values : {&weights, &x}) {
    std::ranges::generate(*values,
                          [&] { return std::uniform_real_distribution(-1.0F, 1.0F)(random); });
  }
  const ConstScaledMatrix matrix{{weights.data(), {n, n}}};
  std::vector<uint8_t> packed(packed_weights_bytes(context_.isa(), matrix));
  pack_weights(context_, matrix, packed);
  const View rows(x.data(), {m, n});
  const Plan layer = PreparedLinear(context_, packed, {.activation = Activation::tanh})
                         .plan(context_, ConstView(rows), rows);
  const Plan down_columns = plan_softmax(context_, rows, rows, 0);
  const std::vector<PlannedCall> calls{{layer, {x.data()}, {hidden.data()}},
                                       {down_columns, {hidden.data()}, {out.data()}},
                                       {layer, {out.data()}, {hidden.data()}},
                                       {layer, {hidden.data()}, {out.data()}}};
  const Buffer workspace(workspace_bytes(calls));
  run_together(SerialContext(), calls, workspace);
  const std::vector<float> expected = std::exchange(out, std::vector<float>(m * n));
  std::vector<PlannedCall> again = calls;
  again[1].outputs[0] = again[3].outputs[0] = out.data();
  again[2].inputs[0] = out.data();
  run_together(context_, again, workspace);
  EXPECT_EQ(out, expected);
}

TEST(RangeLock, AWriterExcludesOnlyThoseWhoOverlapIt) {
  RangeLock lock;
  {
    const RangeLock::Writing writing(lock, {0, 10});
    // These would never finish if they waited for the writer.
    std::jthread([&] { const RangeLock::Reading reading(lock, {10, 20}); }).join();
    std::jthread([&] { const RangeLock::Writing other(lock, {10, 20}); }).join();
  }
  // A writer adds one to every counter of its range, which is made of whole pairs.
  std::vector<int> counters(16);
  std::vector<std::jthread> threads;
  std::atomic<int> added = 0;
  for (unsigned seed = 0; seed < 6; ++seed) {
    threads.emplace_back([&, seed] {
      std::mt19937 random(seed);
      for (int turn = 0; turn < 1500; ++turn) {
        const uintptr_t begin = 2 * (random() % 8),
                        end = begin + 2 + 2 * (random() % (8 - begin / 2));
        if (seed < 2) {
          const RangeLock::Writing writing(lock, {begin, end});
          for (uintptr_t i = begin; i < end; ++i) ++counters[i];
          added += static_cast<int>(end - begin);
        } else {
          const RangeLock::Reading reading(lock, {begin, end});
          for (uintptr_t i = begin; i < end; i += 2) ASSERT_EQ(counters[i], counters[i + 1]);
        }
      }
    });
  }
  threads.clear();
  EXPECT_EQ(std::reduce(counters.begin(), counters.end()), added);
}

}  // namespace
}  // namespace opsmith
