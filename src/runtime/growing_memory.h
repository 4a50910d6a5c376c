#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

namespace opsmith {

/// Zeroed memory that grows without being copied: Linux moves its pages to a larger range of
/// addresses. It takes at most a huge page more than is in use.
class GrowingMemory {
 public:
  GrowingMemory() = default;
  GrowingMemory(GrowingMemory&& other) noexcept { *this = std::move(other); }
  GrowingMemory& operator=(GrowingMemory&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    std::swap(ready_, other.ready_);
    std::swap(lead_, other.lead_);
    return *this;
  }
  ~GrowingMemory();

  /// It may change `data()`. If it throws, nothing has changed.
  void reserve(int64_t bytes) {
    if (bytes > ready_) prepare(bytes);
  }
  std::byte* data() const { return data_; }

 private:
  static int64_t next_lead();
  void prepare(int64_t bytes);
  void grow(int64_t bytes);

  std::byte* data_ = nullptr;
  int64_t bytes_ = 0;
  int64_t ready_ = 0;           ///< So many can be reserved with nothing to do.
  int64_t lead_ = next_lead();  ///< How far ahead of its use a large array is touched.
};

/// The same, for elements that are valid as zeros.
template <class T>
class GrowingArray {
 public:
  void reserve(int64_t count) { memory_.reserve(count * int64_t{sizeof(T)}); }
  T* data() const { return reinterpret_cast<T*>(memory_.data()); }
  T& operator[](int64_t i) const { return data()[i]; }

 private:
  GrowingMemory memory_;
};

}  // namespace opsmith
