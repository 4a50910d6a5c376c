// Except for Philox and dropout, these are plain loops that the compiler vectorises.

#include "simd/target.h"

#include "base/half.h"
#include "kernels/random/kernels.h"
#include "kernels/random/philox.h"
#include "kernels/random/threefry.h"
#include "kernels/random/variates.h"

namespace opsmith::OPSMITH_TARGET {
namespace {

template <class V>
void count_philox(const RandomStream& from, int64_t words, uint32_t* out) {
  const PhiloxKey key = philox_key(from.seed);
  const auto lane_numbers = V::sub_bits(V::running_sum(V::splat_bits(1)), V::splat_bits(1));
  const auto low = V::splat_bits(static_cast<uint32_t>(from.subsequence));
  const auto high = V::splat_bits(static_cast<uint32_t>(from.subsequence >> 32));
  // Two vectors at a time: a round is one chain of dependent multiplications.
  for (uint64_t block = from.offset / 4; words > 0;
       words -= 8 * V::lanes(), block += 2 * V::lanes(), out += 8 * V::lanes()) {
    auto a0 = V::add_bits(lane_numbers, V::splat_bits(static_cast<uint32_t>(block)));
    auto b0 = V::add_bits(a0, V::splat_bits(V::lanes()));
    auto a1 = V::splat_bits(static_cast<uint32_t>(block >> 32)), b1 = a1, a2 = low, b2 = low,
         a3 = high, b3 = high;
    simd::unrolled<philox_rounds>([&](int round) OPSMITH_INLINE_LAMBDA {
      philox_round<V>(key.of_round(round), a0, a1, a2, a3);
      philox_round<V>(key.of_round(round), b0, b1, b2, b3);
    });
    V::store_interleaved(out, a0, a1, a2, a3);
    V::store_interleaved(out + 4 * V::lanes(), b0, b1, b2, b3);
  }
}

template <class Word, int n>
void count_threefry(const RandomStream& given, int64_t words, uint32_t* __restrict out) {
  constexpr int halves = sizeof(Word) / 4;
  constexpr int block_words = n * halves;
  const RandomStream from = given;
  const auto word_of = [](uint64_t first, uint64_t second, int i) OPSMITH_INLINE_LAMBDA {
    const int bit = 32 * halves * i;
    return static_cast<Word>(bit < 64 ? first >> bit : bit < 128 ? second >> (bit - 64) : 0);
  };
  for (int64_t i = 0; i < words / block_words; ++i) {
    Word x[n], key[n];
    simd::unrolled<n>([&](int w) OPSMITH_INLINE_LAMBDA {
      x[w] = word_of(from.offset / block_words + i, from.subsequence, w);
      key[w] = word_of(from.seed, 0, w);
    });
    threefry(x, key);
    simd::unrolled<n>([&](int w) OPSMITH_INLINE_LAMBDA {
      __builtin_memcpy(out + (i * n + w) * halves, &x[w], sizeof(Word));
    });
  }
}

void twist(uint32_t* x) {
  const auto step = [x](int64_t k, int64_t next, int64_t far) OPSMITH_INLINE_LAMBDA {
    const uint32_t y = (x[k] & 0x80000000) | (x[next] & 0x7fffffff);
    x[k] = x[far] ^ y >> 1 ^ (0x9908b0df & (0 - (y & 1)));
  };
  for (int64_t k = 0; k < 227; ++k) step(k, k + 1, k + 397);
  for (int64_t k = 227; k < 623; ++k) step(k, k + 1, k - 227);
  step(623, 0, 396);
}

void temper(const uint32_t* __restrict state, int64_t count, uint32_t* __restrict out) {
  for (int64_t i = 0; i < count; ++i) {
    uint32_t y = state[i] ^ state[i] >> 11;
    y ^= y << 7 & 0x9d2c5680;
    y ^= y << 15 & 0xefc60000;
    out[i] = y ^ y >> 18;
  }
}

template <class T>
void make_variates(const Variates& wanted, const uint32_t* __restrict w, int64_t count,
                   T* __restrict out) {
  using namespace variates;
  const auto location = static_cast<T>(wanted.location), scale = static_cast<T>(wanted.scale);
  const auto each = [&](const auto& standard) OPSMITH_INLINE_LAMBDA {
    for (int64_t i = 0; i < count; ++i) out[i] = location + scale * standard(i);
  };
  const auto pairs = [&](const auto& standard) OPSMITH_INLINE_LAMBDA {
    for (int64_t i = 0; i < count / 2; ++i) {
      const Pair<T> pair = standard(i);
      out[2 * i] = location + scale * pair.first;
      out[2 * i + 1] = location + scale * pair.second;
    }
  };
  if (wanted.kind == Variate::normal || wanted.kind == Variate::log_normal) {
    pairs([&](int64_t i)
              OPSMITH_INLINE_LAMBDA { return normal_pair<T>(w + i * int64_t{sizeof(T) / 2}); });
    if (wanted.kind == Variate::normal) return;
    for (int64_t i = 0; i < count; ++i) out[i] = exponential(out[i]);
  } else if constexpr (sizeof(T) == 4) {
    if (wanted.kind == Variate::uniform)
      return each([&](int64_t i) OPSMITH_INLINE_LAMBDA { return uniform(w[i]); });
    pairs([&](int64_t i) OPSMITH_INLINE_LAMBDA {
      return Pair<T>{uniform_of_half(w[i] & 0xffff), uniform_of_half(w[i] >> 16)};
    });
  } else if (wanted.kind == Variate::uniform) {
    each([&](int64_t i) OPSMITH_INLINE_LAMBDA { return uniform(w[2 * i], w[2 * i + 1] >> 11); });
  } else {
    each([&](int64_t i) OPSMITH_INLINE_LAMBDA {
      return uniform(w[2 * i] >> 11 | w[2 * i + 1] << 21, w[2 * i + 1] >> 11);
    });
  }
}

template <class V>
void drop(const DropoutWords& given, const void* x, DType dtype, int64_t count, void* out) {
  const DropoutWords mask = given;
  with_float_type(dtype, [&]<class T>(T) {
    simd::for_each_vector<V>(count, [&](int64_t i, auto... rest) OPSMITH_INLINE_LAMBDA {
      const auto factor =
          V::if_less(V::convert(V::shift_right(V::load_bits(mask.words + i), 8)),
                     V::splat(mask.probability * 0x1p24F), V::splat(0.0F), V::splat(mask.scale));
      V::store(static_cast<T*>(out) + i,
               V::mul(V::load(static_cast<const T*>(x) + i, rest...), factor), rest...);
    });
  });
}

}  // namespace

constinit const RandomKernels random_kernels_table{
    .count = {count_philox<Vector>, count_threefry<uint32_t, 2>, count_threefry<uint64_t, 2>,
              count_threefry<uint32_t, 4>, count_threefry<uint64_t, 4>},
    .twist = twist,
    .temper = temper,
    .floats = make_variates<float>,
    .doubles = make_variates<double>,
    .drop = drop<Vector>,
};

}  // namespace opsmith::OPSMITH_TARGET
