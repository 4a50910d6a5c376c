#include "base/fork_guard.h"

#include <pthread.h>

#include <map>
#include <mutex>
#include <utility>

namespace opsmith {
namespace {

class ForkGuards {
 public:
  // It is never destroyed, because guards may outlive this file's static objects.
  static ForkGuards& all() {
    static auto* guards = new ForkGuards;
    return *guards;
  }

  int64_t add(ForkGuard::Handlers handlers) {
    const std::scoped_lock lock(mutex_);
    handlers_.emplace(++added_, std::move(handlers));
    return added_;
  }

  void remove(int64_t number) {
    const std::scoped_lock lock(mutex_);
    handlers_.erase(number);
  }

 private:
  using Handlers = ForkGuard::Handlers;

  ForkGuards() {
    pthread_atfork([] { all().mutex_.lock(), all().run(&Handlers::before); },
                   [] { all().run(&Handlers::in_parent), all().mutex_.unlock(); },
                   [] { all().run(&Handlers::in_child), all().mutex_.unlock(); });
  }

  void run(std::function<void()> Handlers::* stage) {
    for (auto& [number, handlers] : handlers_) (handlers.*stage)();
  }

  std::mutex mutex_;
  std::map<int64_t, Handlers> handlers_;
  int64_t added_ = 0;
};

}  // namespace

ForkGuard::ForkGuard(Handlers handlers) : number_(ForkGuards::all().add(std::move(handlers))) {}

ForkGuard::~ForkGuard() { ForkGuards::all().remove(number_); }

}  // namespace opsmith
