#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <shared_mutex>

#include "base/prefetch.h"

namespace opsmith {

/// A readers-writer lock for data that many threads read all the time. Unlike std::shared_mutex,
/// readers do not share a cache line, and a stream of them cannot starve a writer.
/// Hold it only inside a task, never around `parallel_for`: the pool's threads may be waiting for
/// it.
class ReadMostlyLock {
 public:
  void lock_shared();
  void unlock_shared();
  void lock();
  void unlock();

 private:
  struct alignas(cache_line) Slot {
    std::shared_mutex mutex;
  };
  std::shared_mutex& own_slot();

  std::array<Slot, 32> slots_;
  std::mutex writer_;
  std::atomic<bool> writing_ = false;
};

}  // namespace opsmith
