#include "runtime/range_lock.h"

#include <atomic>
#include <utility>

namespace opsmith {

bool RangeLock::any_before(const Holder* holders, uint64_t ticket, const AddressRange& range) {
  for (; holders != nullptr; holders = holders->next) {
    if (holders->ticket < ticket && holders->range.overlaps(range)) return true;
  }
  return false;
}

void RangeLock::unlink(Holder*& list, const Holder& holder) {
  Holder** link = &list;
  while (*link != &holder) link = &(*link)->next;
  *link = holder.next;
}

RangeLock::Slot& RangeLock::own_slot() {
  static std::atomic<size_t> threads_seen = 0;
  thread_local const size_t number = threads_seen++;
  return slots_[number % slots_.size()];
}

RangeLock::Reading::Reading(RangeLock& lock, AddressRange range) : slot_(lock.own_slot()) {
  std::unique_lock guard(slot_.mutex);
  holder_ = {range, lock.tickets_, std::exchange(slot_.readers, &holder_)};
  slot_.changed.wait(guard, [&] { return !any_before(lock.writers_, holder_.ticket + 1, range); });
}

RangeLock::Reading::~Reading() {
  const std::scoped_lock guard(slot_.mutex);
  unlink(slot_.readers, holder_);
  slot_.changed.notify_all();
}

RangeLock::Writing::Writing(RangeLock& lock, AddressRange range) : lock_(lock) {
  for (Slot& slot : lock.slots_) slot.mutex.lock();
  holder_ = {range, ++lock.tickets_, std::exchange(lock.writers_, &holder_)};
  for (Slot& slot : lock.slots_) slot.mutex.unlock();
  for (Slot& slot : lock.slots_) {
    std::unique_lock guard(slot.mutex);
    slot.changed.wait(guard, [&] {
      return !any_before(slot.readers, holder_.ticket, range) &&
             !any_before(lock.writers_, holder_.ticket, range);
    });
  }
}

RangeLock::Writing::~Writing() {
  for (Slot& slot : lock_.slots_) slot.mutex.lock();
  unlink(lock_.writers_, holder_);
  for (Slot& slot : lock_.slots_) {
    slot.changed.notify_all();
    slot.mutex.unlock();
  }
}

}  // namespace opsmith
