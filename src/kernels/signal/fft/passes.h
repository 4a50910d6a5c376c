#pragma once

// Decimation in frequency, on a lane buffer.

#include <cstdint>

#include "base/prefetch.h"
#include "kernels/signal/fft/kernels.h"
#include "simd/wide.h"

namespace opsmith::OPSMITH_TARGET {

template <class W>
struct Split {
  typename W::Vector re, im;

  OPSMITH_INLINE static Split load(const auto* from) {
    return {W::load(from), W::load(from + W::lanes)};
  }
  OPSMITH_INLINE void store(auto* to) const {
    W::store(to, re);
    W::store(to + W::lanes, im);
  }
  OPSMITH_INLINE Split operator+(Split b) const { return {re + b.re, im + b.im}; }
  OPSMITH_INLINE Split operator-(Split b) const { return {re - b.re, im - b.im}; }
  OPSMITH_INLINE Split times(auto real, auto imaginary) const {
    return {re * real - im * imaginary, re * imaginary + im * real};
  }
  OPSMITH_INLINE Split plus_i(Split b) const { return {re - b.im, im + b.re}; }
  OPSMITH_INLINE Split minus_i(Split b) const { return {re + b.im, im - b.re}; }
};

/// Calls `put(first + k * step, frequency k)`.
template <class S>
OPSMITH_INLINE void four_points(S a, S b, S c, S d, int first, int step, const auto& put) {
  put(first, (a + c) + (b + d));
  put(first + step, (a - c).minus_i(b - d));
  put(first + 2 * step, (a + c) - (b + d));
  put(first + 3 * step, (a - c).plus_i(b - d));
}

/// Opposite frequencies share their products. `known` is the radix, or zero.
template <class S, int known, class T>
OPSMITH_INLINE void odd_points(int radix, const T* roots, const auto& get, const auto& put) {
  constexpr int room = (known != 0 ? known : largest_radix) / 2 + 1;
  const int half = (known != 0 ? known : radix) / 2;
  S sums[room], differences[room];
  const S first = get(0);
  S total = first;
  for (int j = 1; j <= half; ++j) {
    sums[j] = get(j) + get(2 * half + 1 - j);
    differences[j] = get(j) - get(2 * half + 1 - j);
    total = total + sums[j];
  }
  put(0, total);
#pragma GCC unroll 3
  for (int k = 1; k <= half; ++k) {
    const T* root = roots + 2 * int64_t{k};
    S even{first.re + sums[1].re * root[0], first.im + sums[1].im * root[0]};
    S odd{differences[1].re * root[1], differences[1].im * root[1]};
    for (int j = 2, power = k; j <= half; ++j) {
      power += power + k > 2 * half ? k - 2 * half - 1 : k;
      root = roots + 2 * int64_t{power};
      even = {even.re + sums[j].re * root[0], even.im + sums[j].im * root[0]};
      odd = {odd.re + differences[j].re * root[1], odd.im + differences[j].im * root[1]};
    }
    put(k, even.plus_i(odd));
    put(2 * half + 1 - k, even.minus_i(odd));
  }
}

template <class S, int known, class T>
OPSMITH_INLINE void butterfly(int radix, const T* roots, const auto& get, const auto& put) {
  if constexpr (known == 2) {
    const S a = get(0), b = get(1);
    put(0, a + b);
    put(1, a - b);
  } else if constexpr (known == 4) {
    four_points(get(0), get(1), get(2), get(3), 0, 1, put);
  } else if constexpr (known == 8) {
    constexpr auto root = static_cast<T>(0.70710678118654752440L);
    const S a = get(0) - get(4), b = get(1) - get(5), c = get(2) - get(6), d = get(3) - get(7);
    four_points(get(0) + get(4), get(1) + get(5), get(2) + get(6), get(3) + get(7), 0, 2, put);
    four_points(a, S{(b.re + b.im) * root, (b.im - b.re) * root}, S{c.im, -c.re},
                S{(d.im - d.re) * root, (d.re + d.im) * -root}, 1, 2, put);
  } else {
    odd_points<S, known>(radix, roots, get, put);
  }
}

struct Prefetches {
  const char* next;
  const char* end;
};

template <class W, int known, class T>
[[gnu::flatten]] void run_pass(const FftPass<T> pass, T* data, int64_t length,
                               Prefetches& prefetches) {
  using S = Split<W>;
  constexpr int64_t element = 2 * W::lanes;
  const int64_t radix = known != 0 ? known : pass.radix;
  const int64_t stride = pass.span * element;
  const char* ahead = prefetches.next;
  const char* const end = prefetches.end;
  for (T* block = data; block != data + length * element; block += radix * stride) {
    const auto run = [&](int64_t j, bool twiddled) {
      // Half of what it reads itself, so that two passes cover as much memory as the buffer has.
      constexpr int64_t share = (known != 0 ? known : 8) * sizeof(T) * W::lanes;
      if (ahead < end) {
        for (int64_t offset = 0; offset < share; offset += cache_line)
          __builtin_prefetch(ahead + offset, 0, 2);
        ahead += share;
      }
      T* at = block + j * element;
      const T* twiddles = pass.twiddles + 2 * j * (radix - 1);
      butterfly<S, known>(
          static_cast<int>(radix), pass.roots, [&](int64_t i) { return S::load(at + i * stride); },
          [&](int64_t k, S y) {
            (twiddled && k > 0 ? y.times(twiddles[2 * k - 2], twiddles[2 * k - 1]) : y)
                .store(at + k * stride);
          });
    };
    if (pass.span == 1) {
      run(0, false);
    } else {
      for (int64_t j = 0; j < pass.span; ++j) run(j, true);
    }
  }
  prefetches.next = ahead;
}

/// Depth first, until a block fits the first-level cache.
template <class W, class T>
void run_passes(const FftPass<T>* pass, const FftPass<T>* end, T* data, int64_t length,
                Prefetches& prefetches) {
  for (; pass != end; ++pass) {
    const int64_t radix = pass->radix;
    (radix == 8   ? run_pass<W, 8, T>
     : radix == 4 ? run_pass<W, 4, T>
     : radix == 2 ? run_pass<W, 2, T>
     : radix == 3 ? run_pass<W, 3, T>
     : radix == 5 ? run_pass<W, 5, T>
     : radix == 7 ? run_pass<W, 7, T>
                  : run_pass<W, 0, T>)(*pass, data, length, prefetches);
    if (length * 2 * sizeof(typename W::Vector) > 32 << 10) {
      for (int64_t k = 0; k < radix; ++k)
        run_passes<W>(pass + 1, end, data + k * pass->span * 2 * W::lanes, pass->span, prefetches);
      return;
    }
  }
}

template <class W, class T>
void transform(const LaneTask<T>& task) {
  const auto* ahead = static_cast<const char*>(task.ahead);
  Prefetches prefetches{ahead, ahead + task.ahead_bytes};
  run_passes<W>(task.fft->passes, task.fft->passes + task.fft->pass_count, task.buffer,
                task.fft->length, prefetches);
}

}  // namespace opsmith::OPSMITH_TARGET
