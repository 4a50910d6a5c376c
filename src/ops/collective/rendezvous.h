#pragma once

// How the ranks of a host come to share memory.
//
// Rank 0 makes an anonymous file, and hands it to the others over an abstract Unix socket. Neither
// has a name in any file system, so nothing can be left behind, and /dev/shm plays no part. The
// connections stay open, because their closing is how a rank's death shows.

#include <chrono>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "base/file.h"

namespace opsmith::collective {

using Clock = std::chrono::steady_clock;

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();
  operator int() const { return number_; }

 private:
  int number_;
};

struct Meeting {
  Mapping memory;  ///< Zeros, all of them backed by memory.
  /// By rank. Rank 0 has one to each other rank, and they have only the one to rank 0.
  std::vector<Descriptor> connections;

  bool has_left(int rank) const;
};

Meeting meet(std::string_view name, int rank, int size, int64_t bytes, Clock::time_point deadline);

}  // namespace opsmith::collective
