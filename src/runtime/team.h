#pragma once

// A team is the workers of one `parallel_for`, which go through any number of phases together.
//
// Every worker runs the same list of phases. In each, it claims the tasks of its own contiguous
// share, which keeps neighbouring data on one core, and then helps with the others. It then waits
// for the tasks that other workers have claimed, but never for a worker to arrive. So a team is
// right on a pool that runs its workers one after another, and a worker that the system has
// descheduled holds up only the task that it has in hand.

#include <cstdint>

#include "opsmith/context.h"

namespace opsmith {

class Team;

/// One worker's view of its team.
class Member {
 public:
  /// Runs this worker's part of the next phase, once all tasks of the earlier ones have finished.
  /// The tasks are first shared among `workers`, but any worker of the team may run one. Nothing
  /// runs after a phase in which a task threw.
  void run_phase(int workers, int64_t tasks, TaskBody body);

 private:
  friend void run_team(const Context& context, int size, FunctionRef<void(Member&)> phases);
  Member() = default;

  Team* team_ = nullptr;  ///< Null for a worker that is alone, or stands for a scheduler's workers.
  const TaskScheduler* scheduler_ = nullptr;
  int size_ = 1;
  int worker_ = 0;
  int64_t earlier_tasks_ = 0;
  int64_t earlier_shares_ = 0;
};

/// Calls `phases` on up to `size` workers. It must make the same calls of `run_phase` on each, and
/// do nothing else that matters. If tasks throw, the earliest one's exception is thrown after the
/// join, so that the message does not depend on timing.
void run_team(const Context& context, int size, FunctionRef<void(Member&)> phases);

}  // namespace opsmith
