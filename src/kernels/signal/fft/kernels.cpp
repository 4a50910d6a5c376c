#include "simd/target.h"

#include "kernels/signal/fft/kernels.h"
#include "kernels/signal/fft/lanes.h"

namespace opsmith::OPSMITH_TARGET {
namespace {

/// A vector of complex numbers as they lie in memory.
template <class T, int width>
struct Pairs : simd::Wide<T, width> {
  using W = simd::Wide<T, width>;
  using Vector = typename W::Vector;

  OPSMITH_INLINE static Vector splat(T real, T imaginary) {
    return W::template zip<0>(Vector{} + real, Vector{} + imaginary);
  }
  OPSMITH_INLINE static Vector product(Vector a, Vector b) {
    const Vector crossed = W::shuffle(a, a, [](int i) { return i ^ 1; }) * splat(-1, 1);
    return a * W::shuffle(b, b, [](int i) { return i & ~1; }) +
           crossed * W::shuffle(b, b, [](int i) { return i | 1; });
  }
  OPSMITH_INLINE static Vector reversed(Vector a) {
    return W::shuffle(a, a, [](int i) { return (width - 1 - i) ^ 1; });
  }
};

/// Calls `body(pairs, k)` for vectors of the numbers from `k` to `end`, and then for single ones.
template <class T, int width>
OPSMITH_INLINE void for_each_pairs(int64_t k, int64_t end, const auto& body) {
  constexpr int together = width < 2 ? 1 : width / 2;
  for (; k + together <= end; k += together) body(Pairs<T, 2 * together>{}, k);
  for (; k < end; ++k) body(Pairs<T, 2>{}, k);
}

template <class T, int width>
[[gnu::flatten]] void multiply(const T* x, const T* factors, int64_t count, ProductScales<T> scales,
                               T* out) {
  for_each_pairs<T, width>(0, count, [&]<class P>(P, int64_t k) {
    const auto product =
        P::product(P::load(x + 2 * k) * P::splat(1, scales.before), P::load(factors + 2 * k));
    P::store(out + 2 * k, product * P::splat(scales.real, scales.imaginary));
  });
}

template <class T, int width>
[[gnu::flatten]] void mix_mirrored(const T* x, const T* factors, int64_t count,
                                   bool conjugate_factors, T scale, T* out) {
  const T sign = conjugate_factors ? -1 : 1;
  for_each_pairs<T, width>(1, count, [&]<class P>(P, int64_t k) {
    const auto mirror = P::reversed(P::load(x + 2 * (count - k + 1) - P::lanes)) * P::splat(1, -1);
    const auto factor = P::load(factors + 2 * k) * P::splat(1, sign);
    P::store(out + 2 * k, (mirror + P::product(P::load(x + 2 * k) - mirror, factor)) * scale);
  });
}

template <class T, int width>
constexpr FftKernelsOf<T> table_of() {
  using W = simd::Wide<T, width>;
  return {width,
          load_lanes<W, T>,
          transform<W, T>,
          store_lanes<W, T>,
          exchange_lanes<W, T>,
          multiply<T, width>,
          mix_mirrored<T, width>};
}

}  // namespace

constinit const FftKernels fft_kernels_table{table_of<float, Vector::lanes()>(),
                                             table_of<double, (Vector::lanes() + 1) / 2>()};

}  // namespace opsmith::OPSMITH_TARGET
