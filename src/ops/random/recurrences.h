#pragma once

// The engines that step from state to state. Each reaches a stream's place in logarithmic time.

#include <array>
#include <cstdint>

#include "kernels/random/kernels.h"

namespace opsmith::ops::random {

class Xorwow {
 public:
  using Words = std::array<uint32_t, 5>;

  Xorwow(const Words& x, uint32_t d) : x_(x), d_(d) {}
  explicit Xorwow(const RandomStream& from);
  void fill(int64_t count, uint32_t* out);

 private:
  Words x_;
  uint32_t d_;
};

class Mrg32k3a {
 public:
  static constexpr uint64_t m1 = 4294967087, m2 = 4294944443;
  using Triple = std::array<uint64_t, 3>;  ///< Oldest first.

  Mrg32k3a(const Triple& x, const Triple& y) : x_(x), y_(y) {}
  explicit Mrg32k3a(const RandomStream& from);
  /// With numbers from 1 to m1.
  void fill(int64_t count, uint32_t* out);

 private:
  Triple x_, y_;
};

class Twister {
 public:
  using Words = std::array<uint32_t, twister_words>;

  /// Goes on from where this thread left the same stream, if that is nearer.
  Twister(const RandomStream& from, Isa isa);
  ~Twister();
  Twister(const Twister&) = delete;
  void fill(int64_t count, uint32_t* out);

 private:
  const RandomKernels& kernels_;
  RandomStream start_;  ///< Of `words_`.
  Words words_;
  int64_t used_;
};

}  // namespace opsmith::ops::random
