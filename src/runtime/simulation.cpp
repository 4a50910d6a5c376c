#include "opsmith/simulation.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/check.h"

namespace opsmith {
namespace {

double seconds_of(FunctionRef<void()> work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// How long a team would take over tasks of these lengths. As in a real one, a worker takes its own
/// share first, and then helps the next that has any left.
double longest_path(int workers, const std::vector<double>& seconds) {
  struct Worker {
    double clock;
    int64_t
        first;  ///< Its share is the tasks [first, end), and nobody has taken those from `next`.
    int64_t next;
    int64_t end;
    const Worker* helped;
  };
  const int64_t tasks = std::ssize(seconds);
  std::vector<Worker> team(workers);
  for (int i = 0; i < workers; ++i) {
    const int64_t first = part_start(tasks, workers, i);
    team[i] = {0, first, first, part_start(tasks, workers, i + 1), &team[i]};
  }
  for (int64_t done = 0; done < tasks; ++done) {
    // The worker whose clock is earliest is the one that would ask for a task next.
    const auto worker = std::ranges::min_element(team, {}, &Worker::clock);
    auto owner = worker;
    while (owner->next == owner->end) owner = owner + 1 == team.end() ? team.begin() : owner + 1;
    // A helper starts on another share with nothing packed or cached, as its owner did.
    const bool cold = std::exchange(worker->helped, &*owner) != &*owner;
    worker->clock += std::max(seconds[owner->next++], cold ? seconds[owner->first] : 0);
  }
  return std::ranges::max(team, {}, &Worker::clock).clock;
}

}  // namespace

SimulatedContext::SimulatedContext(int workers, Isa isa) : Context(isa), workers_(workers) {
  Check("SimulatedContext").that(workers >= 1, "workers must be positive, got {}", workers);
}

SimulatedContext::Prediction SimulatedContext::predict(FunctionRef<void()> work) const {
  totals_ = {};
  const double serial = seconds_of(work) - totals_.in_phases;
  return {serial + totals_.longest_path, serial, serial + totals_.in_tasks, totals_.phases};
}

void SimulatedContext::parallel_for(int count, FunctionRef<void(int)> body) const {
  if (count > 1) begin_team();
  if (count > 0)
    run_phase(count, count, [&](int64_t task, int, bool) { body(static_cast<int>(task)); });
}

// Each worker's tasks are timed one after another, so that they find in the caches what they would
// on a core of their own.
void SimulatedContext::run_phase(int workers, int64_t tasks, TaskBody body) const {
  std::exception_ptr fault;
  totals_.in_phases += seconds_of([&] {
    std::vector<double> seconds(tasks);
    for (int worker = 0; worker < workers; ++worker) {
      const int64_t first = part_start(tasks, workers, worker);
      for (int64_t task = first; task < part_start(tasks, workers, worker + 1); ++task) {
        seconds[task] = seconds_of([&] {
          try {
            body(task, worker, task == first);
          } catch (...) {
            if (!fault) fault = std::current_exception();
          }
        });
        totals_.in_tasks += seconds[task];
      }
    }
    totals_.longest_path += longest_path(workers, seconds);
  });
  if (workers > 1) totals_.longest_path += phase_seconds;
  ++totals_.phases;
  if (fault) std::rethrow_exception(fault);
}

}  // namespace opsmith
