#pragma once

// Kernels that make one row of an output image, across its channels, and the sparse product.

#include <cstddef>
#include <cstdint>

#include "kernels/dispatch.h"
#include "kernels/elementwise/codec.h"

namespace opsmith {

/// Output pixel p has taps at columns first_column + p * stride + t * dilation, in each of
/// `tap_rows` rows. Those outside [0, width) are left out. Steps are in bytes.
struct WindowRow {
  const std::byte* input;  ///< Column 0 of the first row.
  int64_t tap_rows;
  int64_t tap_row_step;
  int64_t column_step;
  int64_t width;
  int64_t first_column;
  int64_t stride;
  int64_t dilation;
  int64_t taps;
  int64_t pixels;
  int64_t channels;
  std::byte* out;
  int64_t out_step;
};

/// Taps [first, last) of a window that starts at `start` lie in [0, size).
struct TapRange {
  OPSMITH_INLINE TapRange(int64_t start, int64_t dilation, int64_t taps, int64_t size)
      : last(taps) {
    // No window has many taps outside, and a division would cost as much as a narrow pixel.
    while (first < last && start + first * dilation < 0) ++first;
    while (first < last && start + (last - 1) * dilation >= size) --last;
  }
  OPSMITH_INLINE int64_t count() const { return last - first; }

  int64_t first = 0;
  int64_t last;
};

inline constexpr int depthwise_pixels_together = 5;

/// A float32 weight for each tap and channel, in panels of channels. Steps are in floats.
struct DepthwiseFilter {
  const float* weights;  ///< Of the row's first tap.
  int64_t tap_row_step;
  int64_t tap_step;
  int64_t panel_step;
  const float* bias;  ///< Or null.
  float min;
  float max;
  bool integers;  ///< The sums are whole, and are stored as int32.
  /// With scales, whole sums are stored as codes instead.
  const float* scales = nullptr;
  const int32_t* integer_bias = nullptr;
  int32_t zero_point = 0;
};

enum class Pool : uint8_t { max, argmax, average };

struct PoolRow {
  Pool kind;
  RealFormat from;
  RealFormat to;
  /// An average is `factor` times its sum, over its taps in these columns.
  float factor;
  int64_t first_counted;
  int64_t counted_columns;
  /// For `argmax`: where to write, and the index of column 0 in the first row, and in the next.
  uint32_t* indices;
  int64_t first_index;
  int64_t index_step;
};

/// An output coordinate lies `fraction` of the way between two inputs, whose offsets are in bytes.
struct Between {
  int64_t first;
  int64_t second;
  float fraction;
};

struct ResizeRow {
  RealFormat from;
  RealFormat to;
  const std::byte* image;
  Between rows;
  const Between* columns;
  int64_t pixels;
  int64_t channels;
  std::byte* out;
  int64_t out_step;
};

inline constexpr int most_sparse_vectors = 4;

/// Output channels [first, last) of a few vectors of pixels.
struct SparseTile {
  const float* input;  ///< Rows of whole vectors, one for each input channel.
  int64_t pixels;
  const int32_t* channels;
  const float* values;
  const int64_t* offsets;
  int64_t first;
  int64_t last;
  const float* bias;  ///< Or null.
  float min;
  float max;
  DType dtype;
  std::byte* out;  ///< Of channel 0.
  int64_t out_step;
};

struct ConvKernels {
  void (*depthwise)(const WindowRow& row, const DepthwiseFilter& filter);
  void (*pool)(const WindowRow& row, const PoolRow& pool);
  void (*resize)(const ResizeRow& row);
  /// By the number of vectors less one.
  void (*multiply_sparse[most_sparse_vectors])(const SparseTile& tile);
};

OPSMITH_DISPATCH(ConvKernels, conv_kernels)

}  // namespace opsmith
