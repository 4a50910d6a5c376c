#pragma once

#include <utility>

namespace opsmith::ops::collective {

/// An open file that belongs to this process alone: a forked child loses its copy at once. Other
/// ranks learn of a death from a socket's closing, which a copy in a child would put off.
class Descriptor {
 public:
  /// Takes over `number`, unless it is negative.
  explicit Descriptor(int number = -1);
  Descriptor(Descriptor&& other) noexcept
      : number_(std::exchange(other.number_, -1)), process_(other.process_) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    std::swap(process_, other.process_);
    return *this;
  }
  ~Descriptor();
  operator int() const { return number_; }

 private:
  int number_;
  int process_ = 0;
};

}  // namespace opsmith::ops::collective
