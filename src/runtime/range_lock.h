#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "base/prefetch.h"

namespace opsmith {

/// Addresses [begin, end).
struct AddressRange {
  uintptr_t begin = 0;
  uintptr_t end = UINTPTR_MAX;

  bool overlaps(const AddressRange& other) const { return begin < other.end && other.begin < end; }
};

/// A readers-writer lock over ranges of memory, for data that many threads read all the time. A
/// holder waits only for those that came before it and whose range overlaps its own, so nobody
/// starves, and readers share no cache line. Hold it only inside a task, never around
/// `parallel_for`: the pool's threads may be waiting for it.
class RangeLock {
  struct Holder {
    AddressRange range;
    uint64_t ticket = 0;  ///< How many writers had come, counting this one if it writes.
    Holder* next = nullptr;
  };
  struct alignas(cache_line) Slot {
    std::mutex mutex;
    std::condition_variable changed;
    Holder* readers = nullptr;
  };

 public:
  class Reading {
   public:
    Reading(RangeLock& lock, AddressRange range);
    ~Reading();
    Reading(const Reading&) = delete;
    Reading& operator=(const Reading&) = delete;

   private:
    Slot& slot_;
    Holder holder_;
  };

  class Writing {
   public:
    Writing(RangeLock& lock, AddressRange range);
    ~Writing();
    Writing(const Writing&) = delete;
    Writing& operator=(const Writing&) = delete;

   private:
    RangeLock& lock_;
    Holder holder_;
  };

 private:
  static bool any_before(const Holder* holders, uint64_t ticket, const AddressRange& range);
  static void unlink(Holder*& list, const Holder& holder);
  Slot& own_slot();

  std::array<Slot, 32> slots_;
  // These two change only under the mutexes of all the slots, so any one is enough to read them.
  Holder* writers_ = nullptr;
  uint64_t tickets_ = 0;
};

}  // namespace opsmith
