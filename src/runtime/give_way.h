#pragma once

#include <chrono>
#include <thread>

namespace opsmith {

/// Background work calls this often, while it holds no lock that requests need. If every core is
/// busy, a request then waits for one short stretch of that work, and not for a whole time slice of
/// several milliseconds. With a core to spare it returns at once.
inline void give_way() {
  // Each yield can cost the caller a time slice. At this length a delta takes twice as long on busy
  // cores. Stretches of 400 microseconds gave requests of 1 ms a worse 99th percentile.
  constexpr std::chrono::microseconds stretch{200};
  thread_local std::chrono::steady_clock::time_point resumed;
  if (std::chrono::steady_clock::now() - resumed < stretch) return;
  std::this_thread::yield();
  resumed = std::chrono::steady_clock::now();
}

}  // namespace opsmith
