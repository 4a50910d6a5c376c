#include "runtime/team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "base/arithmetic.h"
#include "base/prefetch.h"

namespace opsmith {
namespace {

// In a larger team, several workers start on one share.
constexpr int most_shares = 64;
// How many pauses a worker allows an owner to start its share: a few microseconds. Taking a share
// whole moves its data to another core, which costs more than that wait.
constexpr int pauses_for_owner = 128;

void pause_core() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Most waits end within a task's length. A longer one means that some worker lacks a core, so this
// one gives its own away.
void wait_until(const auto& done) {
  for (int turn = 0; !done(); turn = std::min(turn + 1, 4096)) {
    if (turn < 512) {
      pause_core();
    } else if (turn < 4096) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

}  // namespace

// Tasks and shares are numbered through all the phases, so every counter only grows. Nothing is
// reset between phases, and a worker that has fallen behind finds its phase's numbers taken.
class Team {
 public:
  explicit Team(int size) {
    for (int i = 0; i < std::min(size, most_shares); ++i) shares[i].next = 0;
  }

  void record_fault(int64_t task) {
    const std::scoped_lock lock(fault_mutex);
    if (task > faulty_task.load(std::memory_order_relaxed)) return;
    fault = std::current_exception();
    faulty_task.store(task, std::memory_order_relaxed);
  }

  struct alignas(cache_line) Share {
    int64_t next;  ///< Its next task, unless it is below the share's first of this phase.
  };
  Share shares[most_shares];

  alignas(cache_line) std::atomic<int64_t> finished_tasks = 0;
  /// Shares with no task left to claim. Counting them spares each worker a look at every share.
  std::atomic<int64_t> emptied_shares = 0;
  std::atomic<int> arrived = 0;
  std::atomic<int64_t> faulty_task = INT64_MAX;
  std::mutex fault_mutex;
  std::exception_ptr fault;
};

void Member::run_phase(int workers, int64_t tasks, TaskBody body) {
  if (tasks <= 0) return;
  workers = static_cast<int>(std::min<int64_t>(std::min(workers, size_), tasks));
  if (scheduler_ != nullptr) return scheduler_->run_phase(workers, tasks, body);
  if (team_ == nullptr) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0, task == 0);
    return;
  }

  Team& team = *team_;
  const int shares = std::min(workers, most_shares);
  const int64_t base = std::exchange(earlier_tasks_, earlier_tasks_ + tasks);
  earlier_shares_ += shares;
  const auto failed_earlier = [&] {
    return team.faulty_task.load(std::memory_order_relaxed) < base;
  };
  wait_until([&] {
    return team.finished_tasks.load(std::memory_order_acquire) >= base || failed_earlier();
  });
  if (failed_earlier()) return;

  bool first = true;
  const auto work_on = [&](int share, bool even_if_unstarted) {
    const int64_t begin = base + part_start(tasks, shares, share);
    const int64_t end = base + part_start(tasks, shares, share + 1);
    std::atomic_ref<int64_t> next(team.shares[share].next);
    int64_t seen = next.load(std::memory_order_relaxed);
    if (seen <= begin && !even_if_unstarted) return;
    int64_t finished = 0;
    for (int64_t task; (task = std::max(seen, begin)) < end;) {
      if (!next.compare_exchange_weak(seen, task + 1, std::memory_order_relaxed)) continue;
      if (task + 1 == end) team.emptied_shares.fetch_add(1, std::memory_order_relaxed);
      try {
        body(task - base, worker_, std::exchange(first, false));
      } catch (...) {
        team.record_fault(task);
      }
      ++finished;
      seen = task + 1;
    }
    if (finished > 0) team.finished_tasks.fetch_add(finished, std::memory_order_release);
  };

  int share = worker_ % shares;
  if (worker_ < workers) work_on(share, true);
  for (int turn = 0; team.emptied_shares.load(std::memory_order_relaxed) < earlier_shares_;
       ++turn) {
    share = share + 1 == shares ? 0 : share + 1;
    const bool patient =
        turn < pauses_for_owner && team.arrived.load(std::memory_order_relaxed) == size_;
    work_on(share, !patient);
    if (patient) pause_core();
    // Every share has now been tried, so the rest is in other workers' hands.
    if (turn >= pauses_for_owner + shares) break;
  }
}

void run_team(const Context& context, int size, FunctionRef<void(Member&)> phases) {
  Member member;
  member.size_ = size <= 1 ? 1 : std::clamp(context.threads(), 1, size);
  if (member.size_ == 1) return phases(member);
  if (const TaskScheduler* scheduler = context.scheduler()) {
    member.scheduler_ = scheduler;
    scheduler->begin_team();
    return phases(member);
  }
  Team team(member.size_);
  member.team_ = &team;
  context.parallel_for(member.size_, [&](int worker) {
    Member own = member;
    own.worker_ = worker;
    team.arrived.fetch_add(1, std::memory_order_relaxed);
    phases(own);
  });
  if (team.fault) std::rethrow_exception(team.fault);
}

}  // namespace opsmith
