#pragma once

// State that cannot be plain bytes crosses the ABI as a tensor that holds its number. It is
// destroyed when that tensor is freed. Numbers are random, so a tensor that some tool has carried
// to another process names nothing there.

#include <map>
#include <memory>
#include <mutex>
#include <random>

#include "base/fork_guard.h"
#include "bridge.h"

namespace opsmith::bindings {

template <class State>
class Handles {
 public:
  /// `what` is as in "is not an open file".
  explicit Handles(std::string_view what) : what_(what) {}

  Tensor add(State state) {
    std::random_device entropy;
    const int64_t number = std::uniform_int_distribution<int64_t>(1)(entropy);
    const auto entry = std::make_shared<Entry>(Entry{number, std::move(state)});
    const std::scoped_lock lock(mutex_);
    std::erase_if(entries_, [](const auto& known) { return known.second.expired(); });
    entries_[number] = entry;
    return tensor_over({&entry->number, {1}}, ScalarType::Long, entry);
  }

  /// Null if the number names nothing.
  std::shared_ptr<State> find(const Tensor& handle) {
    const int64_t number = number_of(handle);
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(number);
    const auto entry = found == entries_.end() ? nullptr : found->second.lock();
    return {entry, entry ? &entry->state : nullptr};
  }

  std::shared_ptr<State> operator[](const Tensor& handle) {
    auto state = find(handle);
    if (!state)
      Check("opsmith").fail("handle {} is not {} in this process", number_of(handle), what_);
    return state;
  }

 private:
  static int64_t number_of(const Tensor& handle) {
    return scalar_of<int64_t>(Check("opsmith"), "handle", handle);
  }

  struct Entry {
    int64_t number;
    State state;
  };
  std::string_view what_;
  std::mutex mutex_;
  std::map<int64_t, std::weak_ptr<Entry>> entries_;
  ForkGuard guard_ = hold_during_fork(mutex_);
};

}  // namespace opsmith::bindings
