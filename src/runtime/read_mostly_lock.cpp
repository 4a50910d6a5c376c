#include "runtime/read_mostly_lock.h"

namespace opsmith {

std::shared_mutex& ReadMostlyLock::own_slot() {
  static std::atomic<size_t> threads_seen = 0;
  thread_local const size_t number = threads_seen++;
  return slots_[number % slots_.size()].mutex;
}

void ReadMostlyLock::lock_shared() {
  if (writing_.load(std::memory_order_relaxed)) {
    // Queue behind the writer. The slot is what excludes it; this only lets it have its turn.
    const std::scoped_lock turn(writer_);
    own_slot().lock_shared();
    return;
  }
  own_slot().lock_shared();
}

void ReadMostlyLock::unlock_shared() { own_slot().unlock_shared(); }

void ReadMostlyLock::lock() {
  writer_.lock();
  writing_.store(true, std::memory_order_relaxed);
  for (Slot& slot : slots_) slot.mutex.lock();
}

void ReadMostlyLock::unlock() {
  for (Slot& slot : slots_) slot.mutex.unlock();
  writing_.store(false, std::memory_order_relaxed);
  writer_.unlock();
}

}  // namespace opsmith
