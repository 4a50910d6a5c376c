#include "ops/random/recurrences.h"

#include <vector>

#include "base/check.h"

namespace opsmith::ops::random {
namespace {

/// `step` to the powers 1, 2, 4 and so on, as the images of the unit vectors.
template <class Matrix>
std::vector<Matrix> squares_of(Matrix step, int count, const auto& apply) {
  std::vector<Matrix> squares{step};
  while (std::ssize(squares) < count) {
    for (auto& image : step) image = apply(squares.back(), image);
    squares.push_back(step);
  }
  return squares;
}

/// Takes offset + subsequence * 2^spacing steps.
void skip(auto& state, const RandomStream& from, int spacing, const auto& squares,
          const auto& apply) {
  for (int bit = 0; bit < 64; ++bit) {
    if ((from.offset >> bit & 1) != 0) state = apply(squares[bit], state);
    if ((from.subsequence >> bit & 1) != 0) state = apply(squares[spacing + bit], state);
  }
}

Xorwow::Words stepped(const Xorwow::Words& x) {
  const uint32_t t = x[0] ^ x[0] >> 2;
  return {x[1], x[2], x[3], x[4], x[4] ^ x[4] << 4 ^ t ^ t << 1};
}

constexpr uint32_t weyl_step = 362437;

template <uint64_t modulus>
void skip_triple(Mrg32k3a::Triple& state, const RandomStream& from,
                 const Mrg32k3a::Triple& factors) {
  using Matrix = std::array<Mrg32k3a::Triple, 3>;
  const auto apply = [](const Matrix& images, const Mrg32k3a::Triple& x) {
    Mrg32k3a::Triple sum{};
    for (int i = 0; i < 9; ++i)
      sum[i % 3] = (sum[i % 3] + images[i / 3][i % 3] * x[i / 3]) % modulus;
    return sum;
  };
  constexpr int spacing = 76;
  static const auto squares = squares_of(
      Matrix{{{0, 0, factors[0]}, {1, 0, factors[1]}, {0, 1, factors[2]}}}, spacing + 64, apply);
  Check("draw").that(state != Mrg32k3a::Triple{}, "seed {} leaves MRG32k3a stuck at zero",
                     from.seed);
  skip(state, from, spacing, squares, apply);
}

}  // namespace

Xorwow::Xorwow(const RandomStream& from) {
  const uint32_t a = 1228688033U * (static_cast<uint32_t>(from.seed) ^ 0x2c7f967fU);
  const uint32_t b = 2073658381U * (static_cast<uint32_t>(from.seed >> 32) ^ 0xa03697cbU);
  x_ = {123456789U + a, 362436069U ^ a, 521288629U + b, 88675123U ^ b, 5783321U + a};
  d_ = 6615241U + a + b + weyl_step * static_cast<uint32_t>(from.offset);

  using Matrix = std::array<Words, 160>;
  const auto apply = [](const Matrix& images, const Words& x) {
    Words sum{};
    for (int bit = 0; bit < 160; ++bit) {
      for (int i = 0; i < 5; ++i) sum[i] ^= images[bit][i] & (0 - (x[bit / 32] >> bit % 32 & 1));
    }
    return sum;
  };
  constexpr int spacing = 67;
  static const auto squares = [&] {
    Matrix step{};
    for (int bit = 0; bit < 160; ++bit) {
      step[bit][bit / 32] = 1U << bit % 32;
      step[bit] = stepped(step[bit]);
    }
    return squares_of(step, spacing + 64, apply);
  }();
  skip(x_, from, spacing, squares, apply);
}

void Xorwow::fill(int64_t count, uint32_t* out) {
  Words x = x_;
  uint32_t d = d_;
  for (int64_t i = 0; i < count; ++i) {
    x = stepped(x);
    out[i] = (d += weyl_step) + x[4];
  }
  *this = {x, d};
}

Mrg32k3a::Mrg32k3a(const RandomStream& from) {
  const uint64_t seed = from.seed == 0 ? 12345 : from.seed;
  const uint64_t a = (seed & 0xffffffff) ^ 0x55555555, b = seed >> 32 ^ 0xaaaaaaaa;
  const auto times = [&](uint64_t factor, uint64_t modulus) {
    return seed % modulus * factor % modulus;
  };
  x_ = {times(a, m1), times(b, m1), times(a, m1)};
  y_ = {times(b, m2), times(a, m2), times(b, m2)};
  skip_triple<m1>(x_, from, {m1 - 810728, 1403580, 0});
  skip_triple<m2>(y_, from, {m2 - 1370589, 0, 527612});
}

void Mrg32k3a::fill(int64_t count, uint32_t* out) {
  for (int64_t i = 0; i < count; ++i) {
    x_ = {x_[1], x_[2], (1403580 * x_[1] + 810728 * (m1 - x_[0])) % m1};
    y_ = {y_[1], y_[2], (527612 * y_[2] + 1370589 * (m2 - y_[0])) % m2};
    out[i] = static_cast<uint32_t>(x_[2] - y_[2] + (x_[2] <= y_[2] ? m1 : 0));
  }
}

}  // namespace opsmith::ops::random
