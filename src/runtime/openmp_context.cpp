// The only file that uses OpenMP, so a program with its own threads never starts a second pool.

#include <pthread.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/check.h"
#include "opsmith/context.h"

// Declared here, since clang's tools may come without <omp.h>.
extern "C" {
int omp_get_active_level();
int omp_get_max_active_levels();
int omp_get_max_threads();
}

namespace opsmith {
namespace {

/// A thread that opens parallel regions for the one that came through a `fork`.
///
/// libgomp keeps a team for each thread that has opened a region. A forked child inherits the
/// record of that team but not its threads, and would wait for them for ever. A new thread has no
/// record, so it gets a new team. Ending the team before the fork would also work, but would lose
/// the parent's threadprivate variables.
class StandIn {
 public:
  StandIn() {
    std::thread([this] { serve(); }).detach();
  }

  void run(const FunctionRef<void()>& job) {
    std::unique_lock lock(mutex_);
    job_ = &job;
    changed_.notify_one();
    changed_.wait(lock, [&] { return job_ == nullptr; });
  }

 private:
  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return job_ != nullptr; });
      (*job_)();
      job_ = nullptr;
      changed_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  const FunctionRef<void()>* job_ = nullptr;
};

thread_local bool came_through_fork = false;
// It is never destroyed, because its thread lasts as long as the process.
StandIn* stand_in = nullptr;

// This runs on loading, because the program's own regions leave a team behind too.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  came_through_fork = true;
  stand_in = nullptr;
});

int default_team_size() {
  return omp_get_active_level() < omp_get_max_active_levels() ? omp_get_max_threads() : 1;
}

}  // namespace

OpenMpContext::OpenMpContext(int threads, Isa isa)
    : Context(isa), threads_(threads == 0 ? default_team_size() : threads) {
  Check("OpenMpContext").that(threads >= 0, "threads must not be negative, got {}", threads);
}

void OpenMpContext::parallel_for(int count, FunctionRef<void(int)> body) const {
  const auto region = [&] {
  // Always the full team: libgomp ends and restarts threads when the team's size changes.
#pragma omp parallel for num_threads(threads_) schedule(static, 1)
    for (int i = 0; i < count; ++i) body(i);
  };
  if (!came_through_fork) return region();
  if (stand_in == nullptr) stand_in = new StandIn;
  stand_in->run(region);
}

}  // namespace opsmith
