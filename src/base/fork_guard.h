#pragma once

// A forked child has only the thread that forked, so it must inherit nothing that another holds.

#include <cstdint>
#include <functional>
#include <memory>

namespace opsmith {

/// Like `pthread_atfork`, for as long as it exists. Never make or destroy one while holding a lock
/// that another one takes.
class ForkGuard {
 public:
  struct Handlers {
    std::function<void()> before = [] {};
    std::function<void()> in_parent = [] {};
    std::function<void()> in_child = [] {};
  };

  explicit ForkGuard(Handlers handlers);
  ForkGuard(const ForkGuard&) = delete;
  ~ForkGuard();

 private:
  int64_t number_;
};

/// Makes `fork` wait for `lock`, so that the child gets it free, and what it guards whole.
template <class Lock>
ForkGuard hold_during_fork(Lock& lock) {
  return ForkGuard(
      {[&] { lock.lock(); }, [&] { lock.unlock(); }, [&] { std::construct_at(&lock); }});
}

}  // namespace opsmith
