#pragma once

#include <cstdint>

#include "opsmith/memory.h"

namespace opsmith {

/// Working memory for one call. The calling thread keeps it for its next call, up to 256 MiB, so
/// a training loop faults its pages in once.
class Scratch {
 public:
  explicit Scratch(int64_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  /// The next `count` elements. Take the most strictly aligned types first.
  template <class T>
  T* take(int64_t count) {
    auto* start = reinterpret_cast<T*>(buffer_.data() + used_);
    used_ += count * static_cast<int64_t>(sizeof(T));
    return start;
  }

 private:
  Buffer buffer_;
  int64_t used_ = 0;
};

}  // namespace opsmith
