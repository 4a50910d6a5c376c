#pragma once

#include <cstdint>
#include <utility>

#include "base/arithmetic.h"
#include "base/prefetch.h"

namespace opsmith {

/// Divides a worker's scratch memory while planning. Each part starts on a cache line.
class ScratchLayout {
 public:
  /// Returns the part's offset.
  int64_t take(int64_t bytes) {
    return std::exchange(bytes_, bytes_ + round_up(bytes, cache_line));
  }
  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

}  // namespace opsmith
