#include <algorithm>
#include <atomic>
#include <numeric>

#include "ops/common/contiguous.h"
#include "ops/common/radix_sort.h"
#include "opsmith/error.h"
#include "opsmith/probe.h"
#include "runtime/tasks.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

TEST(Isa, NamesRoundTripAndOthersAreRefused) {
  EXPECT_EQ(available_isas().front(), Isa::scalar);
  for (const Isa isa : available_isas()) EXPECT_EQ(parse_isa(name_of(isa)), isa);
  EXPECT_REFUSED(parse_isa("mmx"), "\"mmx\" is not a known instruction set; choose from scalar");
}

TEST(Isa, AKnownCpuGetsItsBestLevel) {
  const char* expected = std::getenv("OPSMITH_EXPECTED_ISA");
  if (expected == nullptr) GTEST_SKIP() << "only an emulated CPU is known beforehand";
  EXPECT_EQ(name_of(default_isa()), expected);
}

TEST(Tasks, EachRunsOnce) {
  for (const int threads : {1, 3, 8}) {
    std::vector<std::atomic<int>> runs(1001);
    run_tasks(OpenMpContext(threads), threads, std::ssize(runs), [&](int64_t task, int worker) {
      EXPECT_LT(worker, threads);
      ++runs[task];
    });
    EXPECT_TRUE(std::ranges::all_of(runs, [](const auto& count) { return count == 1; }));
  }
}

TEST(Tasks, TheLowestFailureIsReported) {
  const auto body = [](int64_t task, int) {
    if (task % 30 == 17) throw Error("task " + std::to_string(task));
  };
  EXPECT_REFUSED(run_tasks(BackwardsContext(4, Isa::scalar), 4, 100, body), "task 17");
}

TEST(Tasks, SmallJobsStayOnTheCallingThread) {
  EXPECT_EQ(workers_for(OpenMpContext(64), 10'000), 1);
  EXPECT_EQ(workers_for(OpenMpContext(64), 100'000'000), 64);
}

TEST(RadixSort, IsStableAtAnyWidthAndThreadCount) {
  using Entry = std::pair<uint64_t, int64_t>;
  Random random(1);
  for (int trial = 0; trial < 100; ++trial) {
    const auto bits = static_cast<int>(random.integer(0, 62));
    const auto workers = static_cast<int>(random.pick({1, 2, 3, 5, 40}));
    std::vector<Entry> entries(random.pick({0, 1, 2, 7, 300, 5000}));
    const int64_t keys = random.one_in(2) ? 5 : int64_t{1} << bits;
    for (int64_t i = 0; i < std::ssize(entries); ++i) {
      entries[i] = {random.integer(0, keys - 1) % (int64_t{1} << bits), i};
    }
    auto expected = entries;
    std::ranges::sort(expected);
    auto spare = entries;
    SortBuffers<Entry> buffers{entries.data(), spare.data(), std::ssize(entries)};
    radix_sort(BackwardsContext(workers, Isa::scalar), workers, buffers, bits,
               [](const Entry& entry) { return entry.first; });
    ASSERT_TRUE(std::equal(expected.begin(), expected.end(), buffers.entries)) << trial;
  }
}

TEST(Contiguous, CopiesOnlyWhatIsStrided) {
  std::vector<int32_t> values(12);
  std::iota(values.begin(), values.end(), 0);
  const OpenMpContext context;
  const ConstView gaps_between_rows(values.data(), DType::int32, {3, 2}, {4, 1});
  EXPECT_EQ(Contiguous(context, gaps_between_rows, 1).data(), values.data());

  const Contiguous copy(context, ConstView(values.data(), DType::int32, {2, 2, 3}, {1, 0, 4}));
  EXPECT_EQ(std::vector(copy.as<int32_t>(), copy.as<int32_t>() + 12),
            (std::vector{0, 4, 8, 0, 4, 8, 1, 5, 9, 1, 5, 9}));
}

TEST(Probe, ReadsEachLineOfTheNamedRows) {
  std::vector<uint8_t> table(300);
  std::iota(table.begin(), table.end(), 0);
  const ConstView rows(table.data(), {3, 100});
  std::vector<int64_t> ids{1, 0};
  EXPECT_EQ(probe_rows(OpenMpContext(), rows, ids), 100 + 164 + 0 + 64);
  ids[0] = 3;
  EXPECT_REFUSED(probe_rows(OpenMpContext(), rows, ids), "outside the table's 3 rows");
}

}  // namespace
}  // namespace opsmith::test
