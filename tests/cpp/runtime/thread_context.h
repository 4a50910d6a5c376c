#pragma once

#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

#include "opsmith/context.h"

namespace opsmith {

enum class Arrival : uint8_t { together, one_at_a_time, staggered };

/// Gives each call a thread of its own, and so may have many more threads than there are cores.
class ThreadContext final : public Context {
 public:
  ThreadContext(int threads, Arrival arrival) : threads_(threads), arrival_(arrival) {}

  int threads() const override { return threads_; }
  void parallel_for(int count, FunctionRef<void(int)> body) const override {
    std::vector<std::jthread> threads;
    while (count-- > 0) {
      threads.emplace_back(body, count);
      if (arrival_ == Arrival::one_at_a_time) threads.back().join();
      if (arrival_ == Arrival::staggered)
        std::this_thread::sleep_for(std::chrono::microseconds(300));
    }
  }

 private:
  int threads_;
  Arrival arrival_;
};

}  // namespace opsmith
