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

struct SimulatedWorker {
  double clock = 0;
  int64_t next = 0;  ///< The tasks of its share that nobody has taken are [next, end).
  int64_t end = 0;
  bool has_run = false;
};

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

// As in a real team, a worker takes its own share first and then helps the next that has any left.
// The worker whose clock is earliest is the one that would ask for a task next.
void SimulatedContext::run_phase(int workers, int64_t tasks, TaskBody body) const {
  std::exception_ptr fault;
  int64_t faulty_task = tasks;
  totals_.in_phases += seconds_of([&] {
    std::vector<SimulatedWorker> team(workers);
    for (int i = 0; i < workers; ++i) {
      team[i].next = part_start(tasks, workers, i);
      team[i].end = part_start(tasks, workers, i + 1);
    }
    for (int64_t done = 0; done < tasks; ++done) {
      const auto worker = std::ranges::min_element(team, {}, &SimulatedWorker::clock);
      auto owner = worker;
      while (owner->next == owner->end) owner = owner + 1 == team.end() ? team.begin() : owner + 1;
      const int64_t task = owner->next++;
      const double seconds = seconds_of([&] {
        try {
          body(task, static_cast<int>(worker - team.begin()),
               !std::exchange(worker->has_run, true));
        } catch (...) {
          if (task < faulty_task) fault = std::current_exception();
          faulty_task = std::min(faulty_task, task);
        }
      });
      // A clock that did not tick would give every task to one worker.
      worker->clock += std::max(seconds, 1e-9);
      totals_.in_tasks += seconds;
    }
    totals_.longest_path += std::ranges::max(team, {}, &SimulatedWorker::clock).clock;
  });
  if (workers > 1) totals_.longest_path += phase_seconds;
  ++totals_.phases;
  if (fault) std::rethrow_exception(fault);
}

}  // namespace opsmith
