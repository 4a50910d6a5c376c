#include "gpu/dialect.h"

#include "base/arithmetic.h"
#include "gpu/signal/arguments.h"
#include "gpu/threads.h"

namespace opsmith::gpu {
namespace {

template <class T>
struct alignas(2 * sizeof(T)) Number {
  T re, im;

  OPSMITH_DEVICE Number operator+(Number b) const { return {re + b.re, im + b.im}; }
  OPSMITH_DEVICE Number operator-(Number b) const { return {re - b.re, im - b.im}; }
  OPSMITH_DEVICE Number operator*(Number b) const {
    return {fma(re, b.re, -im * b.im), fma(re, b.im, im * b.re)};
  }
};

template <class T>
OPSMITH_DEVICE Number<T> load(const FftEnd& end, const std::byte* line, int64_t j) {
  if (j >= end.count) return {0, 0};
  const bool mirrored = end.numbers == Numbers::bins && 2 * j > end.count;
  const bool real = end.numbers == Numbers::real ||
                    (end.numbers == Numbers::bins && (j == 0 || 2 * j == end.count));
  const auto* parts = reinterpret_cast<const T*>(line + (mirrored ? end.count - j : j) * end.step);
  const Number<T> x{parts[0], real ? 0 : mirrored != end.conjugate ? -parts[1] : parts[1]};
  return end.factors == nullptr ? x : x * static_cast<const Number<T>*>(end.factors)[j];
}

template <class T>
OPSMITH_DEVICE void store(const FftEnd& end, std::byte* line, int64_t k, Number<T> x, T scale) {
  const bool bins = end.numbers == Numbers::bins;
  if (k >= end.count || (bins && 2 * k > end.count)) return;
  if (end.factors != nullptr) x = x * static_cast<const Number<T>*>(end.factors)[k];
  auto* parts = reinterpret_cast<T*>(line + k * end.step);
  parts[0] = x.re * scale;
  if (end.numbers != Numbers::real)
    parts[1] = bins && (k == 0 || 2 * k == end.count) ? 0 : (end.conjugate ? -x.im : x.im) * scale;
}

/// Butterfly `i` of a pass. `Index` is int wherever that is enough, since division is slow.
template <int radix, class T, class Index, class Get, class Put>
OPSMITH_DEVICE void butterfly(const Number<T>* roots, Index length, Index done, Index i,
                              const Get& get, const Put& put) {
  const Index span = length / radix, k = i % done, turn = k * (span / done),
              first = (i - k) * radix + k;
  Number<T> x[radix];
#pragma unroll
  for (int r = 0; r < radix; ++r)
    x[r] = r == 0 || done == 1 ? get(i + r * span) : get(i + r * span) * roots[r * turn];
  if constexpr (radix == 4) {
    const Number<T> a = x[0] + x[2], b = x[1] + x[3], c = x[0] - x[2],
                    d{x[1].im - x[3].im, x[3].re - x[1].re};
    put(first, a + b);
    put(first + done, c + d);
    put(first + 2 * done, a - b);
    put(first + 3 * done, c - d);
  } else {
#pragma unroll 1
    for (int q = 0; q < radix; ++q) {
      Number<T> sum = x[0];
#pragma unroll
      for (int r = 1; r < radix; ++r) sum = sum + x[r] * roots[q * r % radix * span];
      put(first + q * done, sum);
    }
  }
}

template <class... Arguments>
OPSMITH_DEVICE void butterfly_of(int radix, const Arguments&... arguments) {
  if (radix == 4) return butterfly<4>(arguments...);
  if (radix == 2) return butterfly<2>(arguments...);
  if (radix == 3) return butterfly<3>(arguments...);
  if (radix == 5) return butterfly<5>(arguments...);
  if (radix == 7) return butterfly<7>(arguments...);
  if (radix == 11) return butterfly<11>(arguments...);
  butterfly<largest_gpu_radix>(arguments...);
}

/// A block takes as many lines as its shared memory holds.
template <class T>
OPSMITH_DEVICE void in_shared_memory(const FftPasses& p) {
  constexpr int room = fft_shared_bytes / sizeof(Number<T>);
  __shared__ Number<T> halves[2][room];
  const auto length = static_cast<int>(p.length);
  const int together = room / length;
  for_each_by_block(divide_up(p.from.lines.elements, together), [&](int64_t number) {
    const int64_t first = number * together, left = p.from.lines.elements - first;
    const int count = (left < together ? static_cast<int>(left) : together) * length;
    for (int i = thread_in_block(); i < count; i += block_threads)
      halves[0][i] =
          load<T>(p.from, p.from.data + p.from.lines.offset(first + i / length), i % length);
    __syncthreads();
    for (int pass = 0, done = 1; pass < p.count; done *= p.radices[pass++]) {
      const int radix = p.radices[pass], span = length / radix;
      for (int i = thread_in_block(); i < count / radix; i += block_threads) {
        const int line = i / span * length;
        butterfly_of(
            radix, static_cast<const Number<T>*>(p.roots), length, done, i % span,
            [&](int j) { return halves[pass % 2][line + j]; },
            [&](int k, Number<T> x) { halves[1 - pass % 2][line + k] = x; });
      }
      __syncthreads();
    }
    for (int i = thread_in_block(); i < count; i += block_threads)
      store(p.to, p.to.data + p.to.lines.offset(first + i / length), i % length,
            halves[p.count % 2][i], static_cast<T>(p.scale));
    __syncthreads();
  });
}

template <class T>
OPSMITH_DEVICE void one_pass(const FftPasses& p) {
  const int64_t span = p.length / p.radices[0];
  for_each_by_thread(p.from.lines.elements * span, [&](int64_t i) {
    const std::byte* from = p.from.data + p.from.lines.offset(i / span);
    std::byte* to = p.to.data + p.to.lines.offset(i / span);
    butterfly_of(
        p.radices[0], static_cast<const Number<T>*>(p.roots), p.length, p.done, i % span,
        [&](int64_t j) { return load<T>(p.from, from, j); },
        [&](int64_t k, Number<T> x) { store(p.to, to, k, x, static_cast<T>(p.scale)); });
  });
}

template <class T>
OPSMITH_DEVICE void fill_tables(const FftTables& t) {
  const auto root = [](int64_t k, int64_t n) {
    double sine = 0, cosine = 0;
    sincospi(static_cast<double>(2 * (2 * k > n ? k - n : k)) / static_cast<double>(n), &sine,
             &cosine);
    return Number<T>{static_cast<T>(cosine), static_cast<T>(-sine)};
  };
  for_each_by_thread(t.padded, [&](int64_t i) {
    static_cast<Number<T>*>(t.roots)[i] = root(i, t.padded);
    if (t.chirp == nullptr) return;
    const int64_t k = i < t.length ? i : t.padded - i;
    const Number<T> factor =
        k < t.length ? root(k * k % (2 * t.length), 2 * t.length) : Number<T>{0, 0};
    if (i < t.length) static_cast<Number<T>*>(t.chirp)[i] = factor;
    static_cast<Number<T>*>(t.filter)[i] = {factor.re, -factor.im};
  });
}

}  // namespace

OPSMITH_KERNEL(tables_float32, FftTables) { fill_tables<float>(arguments); }
OPSMITH_KERNEL(tables_float64, FftTables) { fill_tables<double>(arguments); }
OPSMITH_KERNEL(whole_float32, FftPasses) { in_shared_memory<float>(arguments); }
OPSMITH_KERNEL_OF_OCCUPANCY(2, whole_float64, FftPasses) { in_shared_memory<double>(arguments); }
OPSMITH_KERNEL(pass_float32, FftPasses) { one_pass<float>(arguments); }
OPSMITH_KERNEL_OF_OCCUPANCY(2, pass_float64, FftPasses) { one_pass<double>(arguments); }

}  // namespace opsmith::gpu
