// MT19937. Its words obey a linear recurrence over GF(2), so the word n places on is the sum of
// those early words whose powers appear in x^n modulo the recurrence's polynomial.

#include <algorithm>
#include <bitset>
#include <list>
#include <vector>

#include "ops/random/recurrences.h"

namespace opsmith::ops::random {
namespace {

constexpr int degree = 19937;
// Stepping this far takes about as long as a jump.
constexpr uint64_t longest_walk = uint64_t{1} << 26;
constexpr size_t most_remembered = 8;

std::vector<uint32_t> words_from(Twister::Words words, int64_t count,
                                 const RandomKernels& kernels) {
  std::vector<uint32_t> all;
  for (; std::ssize(all) < count; kernels.twist(words.data()))
    all.insert(all.end(), words.begin(), words.end());
  return all;
}

Twister::Words first_words(uint32_t seed, const RandomKernels& kernels) {
  Twister::Words x{seed};
  for (uint32_t i = 1; i < x.size(); ++i) x[i] = 1812433253 * (x[i - 1] ^ x[i - 1] >> 30) + i;
  kernels.twist(x.data());
  return x;
}

/// The powers below the degree in the polynomial, by Berlekamp and Massey's algorithm.
std::vector<int> find_lower_terms(const RandomKernels& kernels) {
  const std::vector<uint32_t> words =
      words_from(first_words(1, kernels), int64_t{2} * degree, kernels);
  std::bitset<degree + 1> connection(1), earlier(1), latest;
  for (int n = 0, length = 0, since = 1; n < 2 * degree; ++n, ++since) {
    (latest <<= 1)[0] = (words[n] & 1) != 0;
    if ((connection & latest).count() % 2 == 0) continue;
    const auto before = connection;
    connection ^= earlier << since;
    if (2 * length > n) continue;
    length = n + 1 - length;
    earlier = before;
    since = 0;
  }
  std::vector<int> terms;
  for (int i = 1; i <= degree; ++i) {
    if (connection[i]) terms.push_back(degree - i);
  }
  return terms;
}

/// The coefficients of x^(subsequence * 2^64 + offset), one to a byte.
std::vector<uint8_t> power_for(const RandomStream& to, const RandomKernels& kernels) {
  static const std::vector<int> terms = find_lower_terms(kernels);
  std::vector<uint8_t> power(size_t{2} * degree);
  power[0] = 1;
  for (int bit = 127; bit >= 0; --bit) {
    std::vector<uint8_t> next(power.size());
    const size_t odd = (bit >= 64 ? to.subsequence : to.offset) >> bit % 64 & 1;
    for (size_t i = 0; i < degree; ++i) next[2 * i + odd] = power[i];
    // The highest lower term is so far down that a long run of coefficients can move at once.
    for (int end = 2 * degree, run = degree - terms[0]; end > degree; end -= run) {
      run = std::min(run, end - degree);
      const uint8_t* __restrict high = &next[end - run];
      if (std::find(high, high + run, 1) == high + run) continue;
      for (const int term : terms) {
        uint8_t* __restrict low = &next[end - run - degree + term];
        for (int i = 0; i < run; ++i) low[i] ^= high[i];
      }
    }
    power = std::move(next);
  }
  return power;
}

Twister::Words jumped(const RandomStream& to, const RandomKernels& kernels) {
  const std::vector<uint32_t> early = words_from(
      first_words(static_cast<uint32_t>(to.seed), kernels), degree + twister_words, kernels);
  const std::vector<uint8_t> power = power_for(to, kernels);
  Twister::Words words{};
  for (int i = 0; i < degree; ++i) {
    if (power[i] == 0) continue;
    for (int k = 0; k < twister_words; ++k) words[k] ^= early[i + k];
  }
  return words;
}

struct Place {
  RandomStream start;
  Twister::Words words;
};
thread_local std::list<Place> remembered;

}  // namespace

Twister::Twister(const RandomStream& from, Isa isa) : kernels_(random_kernels(isa)), start_(from) {
  const auto near = std::ranges::find_if(remembered, [&](const Place& place) {
    return place.start.seed == from.seed && place.start.subsequence == from.subsequence &&
           from.offset - place.start.offset < longest_walk && from.offset >= place.start.offset;
  });
  if (near != remembered.end()) {
    start_ = near->start;
    words_ = near->words;
    remembered.erase(near);
  } else if (from.subsequence == 0 && from.offset < longest_walk) {
    start_.offset = 0;
    words_ = first_words(static_cast<uint32_t>(from.seed), kernels_);
  } else {
    words_ = jumped(from, kernels_);
  }
  for (; from.offset - start_.offset >= twister_words; start_.offset += twister_words)
    kernels_.twist(words_.data());
  used_ = static_cast<int64_t>(from.offset - start_.offset);
}

Twister::~Twister() {
  remembered.push_front({start_, words_});
  if (remembered.size() > most_remembered) remembered.pop_back();
}

void Twister::fill(int64_t count, uint32_t* out) {
  while (count > 0) {
    if (used_ == twister_words) {
      kernels_.twist(words_.data());
      start_.offset += twister_words;
      used_ = 0;
    }
    const int64_t taken = std::min(count, twister_words - used_);
    kernels_.temper(&words_[used_], taken, out);
    used_ += taken;
    out += taken;
    count -= taken;
  }
}

}  // namespace opsmith::ops::random
