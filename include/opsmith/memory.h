#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>

namespace opsmith {

/// Asks the operating system to back the whole huge pages inside a range with huge pages when
/// they are first touched. Random row reads then seldom miss the TLB, and fresh memory faults in
/// 512 times less often. Only a hint: it does nothing where the system declines.
void advise_huge_pages(void* data, int64_t bytes);

/// The same for memory that is already in use: also moves its contents there, which Linux does
/// from 6.1 on. Takes about as long as copying the part that is still on small pages.
/// Pages that are shared with another process, or that map a file, stay where they are.
void move_to_huge_pages(void* data, int64_t bytes);

/// Uninitialised memory, aligned to a cache line, and on huge pages when it is large.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t bytes);

  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(data_.get());
  }
  int64_t bytes() const { return data_ ? bytes_ : 0; }
  /// As a plan's workspace.
  operator std::span<std::byte>() const { return {data(), static_cast<size_t>(bytes())}; }

 private:
  struct Free {
    void operator()(void* data) const { std::free(data); }
  };
  std::unique_ptr<void, Free> data_;
  int64_t bytes_ = 0;
};

}  // namespace opsmith
