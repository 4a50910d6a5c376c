#pragma once

// How the ranks of a host come to share memory.
//
// Rank 0 makes an anonymous file, and hands it to the others over an abstract Unix socket. Neither
// has a name in any file system, so nothing can be left behind, and /dev/shm plays no part. The
// connections stay open, because their closing is how a rank's death shows.

#include <chrono>
#include <cstdint>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "ops/collective/descriptor.h"
#include "opsmith/collective.h"

namespace opsmith::ops::collective {

using Clock = std::chrono::steady_clock;

/// When to stop waiting for the other ranks.
struct Patience {
  Clock::time_point deadline;
  const Communicator::Interrupted& interrupted;

  /// Whether there is time left. It throws if the rank is interrupted.
  bool lasts() const;
};

struct Meeting {
  Mapping memory;  ///< Zeros, all of them backed by memory.
  /// By rank. Rank 0 has one to each other rank, and they have only the one to rank 0.
  std::vector<Descriptor> connections;
  /// An epoll set of rank 0's connections. All ranks share it, so each sees any other leave.
  Descriptor watch;

  /// The ranks that have died, or closed their communicator.
  std::vector<int> departed() const;
};

Meeting meet(std::string_view name, int rank, int size, int64_t bytes, const Patience& patience);

}  // namespace opsmith::ops::collective
