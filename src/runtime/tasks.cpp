#include "runtime/tasks.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <vector>

#include "base/arithmetic.h"
#include "base/search.h"
#include "runtime/team.h"

namespace opsmith {
namespace {

// About 5 microseconds of work, twice what waking a spinning thread and joining it costs.
constexpr int64_t least_worker_cost = 96 << 10;
constexpr int64_t least_task_cost = 32 << 10;
// Threads finish within one task of each other, so this bounds idle time to a few percent.
constexpr int64_t tasks_per_worker = 16;
// About a tenth of a millisecond.
constexpr int64_t most_fixed_share_cost = 8 << 20;

void run_ranges(const Context& context, int64_t count, Division division,
                FunctionRef<void(int64_t, int64_t)> body) {
  run_tasks(context, division.workers, division.tasks, [&](int64_t task, int) {
    body(part_start(count, division.tasks, task), part_start(count, division.tasks, task + 1));
  });
}

}  // namespace

int workers_for(const Context& context, int64_t cost) {
  if (cost < 2 * least_worker_cost) return 1;
  return static_cast<int>(
      std::min<int64_t>(cost / least_worker_cost, std::max(context.threads(), 1)));
}

int64_t task_cost_for(int64_t cost, int workers) {
  return std::max(workers == 1 ? cost : cost / (workers * tasks_per_worker), least_task_cost);
}

void run_tasks(const Context& context, int workers, int64_t count,
               FunctionRef<void(int64_t, int)> body) {
  run_team(context, static_cast<int>(std::min<int64_t>(workers, count)), [&](Member& member) {
    member.run_phase(workers, count, [&](int64_t task, int worker, bool) { body(task, worker); });
  });
}

Division divide_evenly(const Context& context, int64_t count, int64_t item_cost) {
  const int64_t cost = count * std::max<int64_t>(item_cost, 1);
  const int workers = workers_for(context, cost);
  return {workers, std::min(count, divide_up(cost, task_cost_for(cost, workers)))};
}

Division divide_streaming(const Context& context, int64_t count, int64_t item_cost) {
  const Division even = divide_evenly(context, count, item_cost);
  if (count * item_cost > even.workers * most_fixed_share_cost) return even;
  return {even.workers, std::min<int64_t>(even.workers, count)};
}

void for_each_range(const Context& context, int64_t count, int64_t item_cost,
                    FunctionRef<void(int64_t, int64_t)> body) {
  run_ranges(context, count, divide_evenly(context, count, item_cost), body);
}

void for_each_share(const Context& context, int64_t count, int64_t item_cost,
                    FunctionRef<void(int64_t, int64_t)> body) {
  run_ranges(context, count, divide_streaming(context, count, item_cost), body);
}

bool all_ranges(const Context& context, int64_t count, int64_t item_cost,
                FunctionRef<bool(int64_t, int64_t)> test) {
  std::atomic<bool> all = true;
  for_each_range(context, count, item_cost, [&](int64_t begin, int64_t end) {
    if (!test(begin, end)) all.store(false, std::memory_order_relaxed);
  });
  return all;
}

void for_each_segments(const Context& context, IndexArray starts, int64_t count, int64_t item_cost,
                       FunctionRef<void(int64_t, int64_t)> body) {
  constexpr int64_t segment_cost = 16;
  const auto cost_before = [&](int64_t s) {
    return (starts[s] - starts[0]) * item_cost + s * segment_cost;
  };
  for_each_range(context, cost_before(count), 1, [&](int64_t begin, int64_t end) {
    const auto segment_at = [&](int64_t cost) {
      return first_position(0, count, [&](int64_t s) { return cost_before(s) >= cost; });
    };
    body(segment_at(begin), segment_at(end));
  });
}

void for_each_job(const Context& context, std::span<const int64_t> costs,
                  FunctionRef<void(const Context&, int64_t)> body) {
  const int64_t total = std::accumulate(costs.begin(), costs.end(), int64_t{0});
  const int workers = workers_for(context, total);
  const int64_t largest_alone = std::max(total / workers, 8 * least_worker_cost);
  std::vector<int64_t> alone;
  for (int64_t job = 0; job < std::ssize(costs); ++job) {
    if (costs[job] > largest_alone || costs[job] == total) {
      body(context, job);
    } else {
      alone.push_back(job);
    }
  }
  const SerialContext serial(context.isa());
  run_tasks(context, workers, std::ssize(alone),
            [&](int64_t task, int) { body(serial, alone[task]); });
}

}  // namespace opsmith
