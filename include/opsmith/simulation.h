#pragma once

// Predicting how an operator would scale on a machine with more cores than this one.

#include <cstdint>

#include "opsmith/context.h"

namespace opsmith {

/// Offers any number of workers, but runs their tasks one at a time on the calling thread and times
/// each. Results are the real ones. The prediction is the longest path through those times, so it
/// shows serial work and imbalance. It is a model: it ignores memory bandwidth, and the cost of
/// moving data between cores.
class SimulatedContext final : public Context, private TaskScheduler {
 public:
  /// What the model charges for waking and joining the workers, and for each phase's hand-over.
  static constexpr double team_seconds = 4e-6;
  static constexpr double phase_seconds = 2e-6;

  struct Prediction {
    double seconds;         ///< With all the workers.
    double serial_seconds;  ///< The part of `seconds` that is spent outside any task.
    double work_seconds;    ///< All the work, added up.
    int64_t phases;
  };

  explicit SimulatedContext(int workers, Isa isa = default_isa());

  /// Calls `work`, which runs operators on this context. One thread may use it at a time.
  Prediction predict(FunctionRef<void()> work) const;

  int threads() const override { return workers_; }
  void parallel_for(int count, FunctionRef<void(int)> body) const override;
  const TaskScheduler* scheduler() const override { return this; }

 private:
  void begin_team() const override { totals_.longest_path += team_seconds; }
  void run_phase(int workers, int64_t tasks, TaskBody body) const override;

  struct Totals {
    double in_phases = 0;
    double in_tasks = 0;
    double longest_path = 0;
    int64_t phases = 0;
  };
  int workers_;
  mutable Totals totals_;
};

}  // namespace opsmith
