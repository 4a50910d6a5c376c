#pragma once

// Each lane of a vector has a transform of its own, so butterflies need no shuffles. An element of
// a lane buffer is a vector of real parts, then one of imaginary parts. All other complex numbers
// are pairs of T. An inverse transform is a forward one with the two parts exchanged.

#include <cstdint>

#include "kernels/dispatch.h"

namespace opsmith {

/// Larger prime factors go through Bluestein's convolution.
inline constexpr int largest_radix = 47;

/// Splits each block of `radix` * `span` elements into `radix` blocks, in place.
template <class T>
struct FftPass {
  int64_t radix;
  int64_t span;
  const T* twiddles;  ///< [span, radix - 1].
  const T* roots;     ///< [radix], of unity.
};

template <class T>
struct LaneFft {
  int64_t length;
  const FftPass<T>* passes;
  int64_t pass_count;
  const int32_t* places;  ///< Where the passes leave each frequency.
};

/// Number j of line l is at data + l * stride + j * step.
template <class T>
struct Lines {
  T* data;
  int64_t stride;
  int64_t step = 2;
};

/// Up to a vector of lines.
template <class T>
struct LaneTask {
  const LaneFft<T>* fft;
  int64_t lines;
  bool inverse;
  T scale;
  T* buffer;  ///< Aligned to a vector.
  /// Memory that the passes prefetch as they go.
  const void* ahead = nullptr;
  int64_t ahead_bytes = 0;
};

/// Between the two halves of a long transform, frequency k of lane l is multiplied by
/// common[k] * by_lane[k][l]. It moves to lane k % lanes of element l in buffer k / lanes.
template <class T>
struct LaneExchange {
  const T* common;
  const T* by_lane;  ///< A lane buffer.
  T* buffers;
  int64_t buffer_stride;
};

/// What is done to each product's parts, and to the imaginary part of its first factor before it.
template <class T>
struct ProductScales {
  T real = 1;
  T imaginary = 1;
  T before = 1;
};

template <class T>
struct FftKernelsOf {
  int64_t lanes;
  void (*load)(const LaneTask<T>& task, const Lines<const T>& in);
  void (*transform)(const LaneTask<T>& task);
  void (*store)(const LaneTask<T>& task, const Lines<T>& out);
  void (*exchange)(const LaneTask<T>& task, const LaneExchange<T>& to);
  /// `out` may be `x`.
  void (*multiply)(const T* x, const T* factors, int64_t count, ProductScales<T> scales, T* out);
  /// Between the bins of a real signal and the transform of its pairs. For 0 < k < count, with
  /// c the conjugate of x[count - k], out[k] = (c + factors[k] * (x[k] - c)) * scale.
  void (*mix_mirrored)(const T* x, const T* factors, int64_t count, bool conjugate_factors, T scale,
                       T* out);
};

struct FftKernels {
  FftKernelsOf<float> floats;
  FftKernelsOf<double> doubles;
};

OPSMITH_DISPATCH(FftKernels, fft_kernels)

}  // namespace opsmith
