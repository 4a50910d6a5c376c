#include "opsmith/simulation.h"

#include <chrono>
#include <thread>

#include "runtime/tasks.h"
#include "support/testing.h"

namespace opsmith::test {
namespace {

// A sleep may last longer than was asked, but never less, so only such bounds are tested.
void sleep_for_ms(int count) { std::this_thread::sleep_for(std::chrono::milliseconds(count)); }

TEST(Simulation, FindsTheLongestPath) {
  const SimulatedContext context(4);
  std::vector<int> runs(8), tasks_of_worker(4);
  const auto prediction = context.predict([&] {
    sleep_for_ms(3);
    run_tasks(context, 4, 8, [&](int64_t task, int worker) {
      sleep_for_ms(task == 0 ? 20 : 2);
      ++runs[task];
      ++tasks_of_worker[worker];
    });
  });
  EXPECT_EQ(runs, std::vector(8, 1));
  EXPECT_EQ(std::ranges::count(tasks_of_worker, 0), 0);
  EXPECT_EQ(prediction.phases, 1);
  EXPECT_GE(prediction.serial_seconds, 0.003);
  EXPECT_GE(prediction.seconds, prediction.serial_seconds + 0.020);
  // The three workers that are not on the longest path each ran a task.
  EXPECT_GE(prediction.work_seconds, prediction.seconds + 0.005);
  EXPECT_REFUSED(SimulatedContext(0), "workers must be positive");
}

}  // namespace
}  // namespace opsmith::test
