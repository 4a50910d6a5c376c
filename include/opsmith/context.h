#pragma once

#include <cstdint>

#include "opsmith/function_ref.h"
#include "opsmith/isa.h"

namespace opsmith {

/// Called with a task's number, the worker that runs it, and whether it is that worker's first.
using TaskBody = FunctionRef<void(int64_t, int, bool)>;

/// Hands out tasks in the library's place, as `SimulatedContext` does. A thread pool needs none.
class TaskScheduler {
 public:
  virtual ~TaskScheduler() = default;
  /// Says that the phases from here on would share one `parallel_for`.
  virtual void begin_team() const = 0;
  /// Runs each task once, on a worker below `workers`, and then throws the lowest one's exception.
  virtual void run_phase(int workers, int64_t tasks, TaskBody body) const = 0;
};

/// Where an operator runs: on whose threads, and with which instruction set.
/// Derive from it to use your own thread pool. Results never depend on the number of threads.
class Context {
 public:
  /// Throws if `isa` is not available.
  explicit Context(Isa isa = default_isa());
  virtual ~Context() = default;

  Isa isa() const { return isa_; }

  /// The most calls that `parallel_for` can run at once.
  virtual int threads() const = 0;

  /// Calls `body(0)` to `body(count - 1)` and returns when all have. `count` is at most
  /// `threads()`. The calls never throw, and one waits only for work that another has already
  /// begun, so they may run in any order, or one at a time.
  virtual void parallel_for(int count, FunctionRef<void(int)> body) const = 0;

  virtual const TaskScheduler* scheduler() const { return nullptr; }

 private:
  Isa isa_;
};

/// Runs operators on the calling thread.
class SerialContext final : public Context {
 public:
  using Context::Context;

  int threads() const override { return 1; }
  void parallel_for(int count, FunctionRef<void(int)> body) const override {
    for (int i = 0; i < count; ++i) body(i);
  }
};

/// Runs operators on OpenMP's threads.
class OpenMpContext final : public Context {
 public:
  /// Zero threads means OpenMP's own setting (`OMP_NUM_THREADS`).
  explicit OpenMpContext(int threads = 0, Isa isa = default_isa());

  int threads() const override { return threads_; }
  void parallel_for(int count, FunctionRef<void(int)> body) const override;

 private:
  int threads_;
};

}  // namespace opsmith
