// Plain loops, which the compiler vectorises.

#include "simd/target.h"

#include "kernels/signal/audio/kernels.h"

namespace opsmith::OPSMITH_TARGET {
namespace {

struct Fixed {
  int32_t re, im;

  OPSMITH_INLINE static Fixed of(FixedComplex word) {
    return {static_cast<int32_t>(word << 16) >> 16, static_cast<int32_t>(word) >> 16};
  }
  OPSMITH_INLINE static int32_t rounded(uint32_t product) {
    return static_cast<int32_t>(product + 16384) >> 15;
  }
  OPSMITH_INLINE FixedComplex word() const {
    return (re & 0xffffU) | static_cast<uint32_t>(im) << 16;
  }
  OPSMITH_INLINE Fixed operator+(Fixed b) const { return {re + b.re, im + b.im}; }
  OPSMITH_INLINE Fixed operator-(Fixed b) const { return {re - b.re, im - b.im}; }
  OPSMITH_INLINE Fixed operator*(int32_t factor) const {
    return {rounded(re * factor), rounded(im * factor)};
  }
  OPSMITH_INLINE Fixed operator*(Fixed w) const {
    return {rounded(re * w.re - im * w.im), rounded(re * w.im + im * w.re)};
  }
};

/// `known` is the quarter, or zero. Short ones are vectorised across the blocks.
template <int64_t known>
OPSMITH_INLINE void bfly4_of(FixedComplex* __restrict data, int64_t blocks, int64_t given,
                             const FixedComplex* __restrict twiddles) {
  const int64_t quarter = known != 0 ? known : given;
  for (int64_t block = 0; block < blocks; ++block) {
    FixedComplex* __restrict x0 = data + 4 * block * quarter;
#pragma GCC ivdep
    for (int64_t j = 0; j < quarter; ++j) {
      const auto input = [&](int64_t p) OPSMITH_INLINE_LAMBDA {
        const Fixed u = Fixed::of(x0[p * quarter + j]) * 8191;
        return p == 0 ? u : u * Fixed::of(twiddles[(p - 1) * quarter + j]);
      };
      const Fixed u0 = input(0), u1 = input(1), u2 = input(2), u3 = input(3);
      const Fixed turned{u1.im - u3.im, u3.re - u1.re};
      x0[j] = (u0 + u2 + u1 + u3).word();
      x0[quarter + j] = (u0 - u2 + turned).word();
      x0[2 * quarter + j] = (u0 + u2 - u1 - u3).word();
      x0[3 * quarter + j] = (u0 - u2 - turned).word();
    }
  }
}

void bfly4(FixedComplex* data, int64_t blocks, int64_t quarter, const FixedComplex* twiddles) {
  if (quarter == 1) return bfly4_of<1>(data, blocks, quarter, twiddles);
  if (quarter == 4) return bfly4_of<4>(data, blocks, quarter, twiddles);
  bfly4_of<0>(data, blocks, quarter, twiddles);
}

void fftr(FixedComplex* data, int64_t count, const FixedComplex* __restrict twiddles) {
  const Fixed first = Fixed::of(data[0]) * 16383;
  data[0] = Fixed{first.re + first.im, 0}.word();
  data[count] = Fixed{first.re - first.im, 0}.word();
  const auto mix = [&](int64_t k) OPSMITH_INLINE_LAMBDA {
    const Fixed l = Fixed::of(data[k]) * 16383, r = Fixed::of(data[count - k]) * 16383;
    const Fixed sum{l.re + r.re, l.im - r.im},
        turned = Fixed{l.re - r.re, l.im + r.im} * Fixed::of(twiddles[k - 1]);
    data[k] = Fixed{(sum.re + turned.re) >> 1, (sum.im + turned.im) >> 1}.word();
    data[count - k] = Fixed{(sum.re - turned.re) >> 1, (turned.im - sum.im) >> 1}.word();
  };
#pragma GCC ivdep
  for (int64_t k = 1; k < count / 2; ++k) mix(k);
  mix(count / 2);
}

void energies(const FixedComplex* __restrict bins, int64_t count, uint32_t* __restrict out) {
  for (int64_t k = 0; k < count; ++k) {
    const Fixed bin = Fixed::of(bins[k]);
    out[k] = static_cast<uint32_t>(bin.re * bin.re) + static_cast<uint32_t>(bin.im * bin.im);
  }
}

void accumulate(const uint32_t* x, const uint16_t* weights, const int64_t* ends, int64_t rows,
                uint64_t* out) {
  uint64_t carried = 0;
  for (int64_t band = 0, i = 0; band <= rows; ++band) {
    uint64_t falling = carried, rising = 0;
    for (const int64_t end = ends[band]; i < end; ++i) {
      falling += uint64_t{x[i]} * weights[2 * i];
      rising += uint64_t{x[i]} * weights[2 * i + 1];
    }
    if (band > 0) out[band - 1] = falling;
    carried = rising;
  }
}

int window(const int16_t* __restrict samples, const int16_t* __restrict weights, int64_t count,
           int16_t* __restrict out) {
  int32_t sizes = 0;
  for (int64_t i = 0; i < count; ++i) {
    out[i] = static_cast<int16_t>(samples[i] * weights[i] >> 12);
    sizes |= out[i] < 0 ? -out[i] : out[i];
  }
  int shift = 0;
  while (shift < 15 && sizes << shift < 1 << 14) ++shift;
  for (int64_t i = 0; i < count; ++i) out[i] = static_cast<int16_t>(out[i] << shift);
  return shift;
}

}  // namespace

constinit const AudioKernels audio_kernels_table{bfly4, fftr, energies, accumulate, window};

}  // namespace opsmith::OPSMITH_TARGET
