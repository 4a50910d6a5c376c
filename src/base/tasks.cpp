#include "base/tasks.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <numeric>
#include <vector>

#include "base/arithmetic.h"
#include "base/prefetch.h"
#include "base/search.h"

namespace opsmith {
namespace {

// About 5 microseconds of work, twice what waking a spinning thread and joining it costs.
constexpr int64_t least_worker_cost = 96 << 10;
constexpr int64_t least_task_cost = 32 << 10;
// Threads finish within one task of each other, so this bounds idle time to a few percent.
constexpr int64_t tasks_per_worker = 16;
// About a tenth of a millisecond.
constexpr int64_t most_fixed_share_cost = 8 << 20;

struct alignas(cache_line) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

// Keeps the exception of the lowest task, so that the message does not depend on timing.
class FirstFault {
 public:
  void record(int64_t task) {
    const std::scoped_lock lock(mutex_);
    if (exception_ && task_ < task) return;
    exception_ = std::current_exception();
    task_ = task;
  }
  void rethrow() const {
    if (exception_) std::rethrow_exception(exception_);
  }

 private:
  std::mutex mutex_;
  std::exception_ptr exception_;
  int64_t task_ = 0;
};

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
  workers = static_cast<int>(std::min<int64_t>(workers, count));
  if (workers <= 1) {
    for (int64_t task = 0; task < count; ++task) body(task, 0);
    return;
  }
  std::vector<Share> shares(workers);
  for (int worker = 0; worker < workers; ++worker) {
    shares[worker].next.store(part_start(count, workers, worker), std::memory_order_relaxed);
    shares[worker].end = part_start(count, workers, worker + 1);
  }
  FirstFault fault;
  context.parallel_for(workers, [&](int worker) {
    for (int turn = 0; turn < workers; ++turn) {
      Share& share = shares[(worker + turn) % workers];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
        if (task >= share.end) break;
        try {
          body(task, worker);
        } catch (...) {
          fault.record(task);
        }
      }
    }
  });
  fault.rethrow();
}

void for_each_range(const Context& context, int64_t count, int64_t item_cost,
                    FunctionRef<void(int64_t, int64_t)> body) {
  const int64_t cost = count * std::max<int64_t>(item_cost, 1);
  const int workers = workers_for(context, cost);
  const int64_t tasks = std::min(count, divide_up(cost, task_cost_for(cost, workers)));
  run_tasks(context, workers, tasks, [&](int64_t task, int) {
    body(part_start(count, tasks, task), part_start(count, tasks, task + 1));
  });
}

void for_each_share(const Context& context, int64_t count, int64_t item_cost,
                    FunctionRef<void(int64_t, int64_t)> body) {
  const int64_t cost = count * item_cost;
  const auto workers = static_cast<int>(std::min<int64_t>(workers_for(context, cost), count));
  if (workers <= 1 || cost > workers * most_fixed_share_cost)
    return for_each_range(context, count, item_cost, body);
  FirstFault fault;
  context.parallel_for(workers, [&](int worker) {
    try {
      body(part_start(count, workers, worker), part_start(count, workers, worker + 1));
    } catch (...) {
      fault.record(worker);
    }
  });
  fault.rethrow();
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
