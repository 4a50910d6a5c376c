#pragma once

// Kernels that make part of an image across its channels, and the sparse product.

#include <cstddef>
#include <cstdint>

#include "kernels/dispatch.h"
#include "kernels/elementwise/codec.h"
#include "kernels/gemm/epilogue_steps.h"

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

/// Where a tap's inputs lie from a pixel's address, and its weights from the filter's, in bytes.
struct DepthwiseTap {
  int64_t input;
  int64_t weights;
};

/// Equally spaced output pixels that have the same taps. Inputs and weights are a word for each
/// channel, and the weights are padded to whole vectors.
struct DepthwiseLine {
  const std::byte* input;
  int64_t pixel_step;
  int64_t pixels;
  int64_t channels;
  const std::byte* weights;
  const DepthwiseTap* taps;
  int64_t tap_count;
  /// It has a row for each pixel. If it is null, the sums go to rows of whole vectors instead.
  const FusedEpilogue* epilogue;
  std::byte* sums;
  int64_t sums_stride;
  /// What to prefetch: inputs at these offsets from each pixel, and a line like the epilogue's own.
  const int64_t* upcoming = nullptr;
  int64_t upcoming_count = 0;
  const std::byte* upcoming_out = nullptr;
};

/// Turns a row of 8-bit pixels into `words` rows of `channels` words. Word j holds the codes of
/// pixel `first + j * step`, and if `paired` of the next, as int16 less their zero point. A pixel
/// outside the row counts as zero, and `first` is -1 or 0.
struct PixelPairs {
  const std::byte* codes;
  int64_t pixels;
  int64_t pixel_step;
  int64_t channels;
  bool is_signed;
  int32_t zero_point;
  bool paired;
  int64_t first;
  int64_t step;
  int64_t words;
  uint32_t* to;
};

/// Two rows of outputs of a 3 x 3 depthwise filter. Steps are in bytes.
struct SlidingRows {
  int64_t stride;  ///< 1 or 2.
  /// Column 0 of each of the `stride` + 3 rows of inputs, or null for a row outside the image.
  const std::byte* inputs[5];
  int64_t input_step;
  int64_t width;
  int64_t first_column;  ///< That of the first output's first tap.
  bool is_signed;        ///< These two describe codes.
  int32_t zero_point;
  /// A word for each channel, padded to whole vectors: the float32 of each of the nine taps, or for
  /// codes the three int8 of each of the filter's columns, from the top down.
  const std::byte* weights;
  int64_t tap_step;
  int64_t pixels;
  int64_t channels;
  /// It has no residual, and nothing for each left row. If it gives no codes, then integer sums
  /// are stored as int32 after its integer bias. Its `out` is the first row.
  FusedEpilogue epilogue;
  int64_t second_row;  ///< From the first. If it is zero, the second row of outputs is dropped.
  /// Unless this is null, the inputs that the next two rows add are prefetched from here on.
  const std::byte* upcoming;
};

/// One row of the windows of some neighbouring outputs. Tap t of pixel p is `bytes` of column
/// `first + p * stride + t * dilation`, or of `zero` if there is no such column. A pixel's taps go
/// next to each other.
struct TapRow {
  const std::byte* inputs;
  int64_t columns;
  int64_t pixel_bytes;
  int64_t first;
  int64_t stride;
  int64_t dilation;
  int64_t pixels;
  int64_t taps;
  int64_t bytes;
  uint8_t zero;
  std::byte* to;
  int64_t to_stride;
};

/// The sides of a tile of Winograd's algorithm.
inline constexpr int winograd_inputs = 6;
inline constexpr int winograd_outputs = 4;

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
  void (*gather_taps)(const TapRow& row);
  void (*depthwise_floats)(const DepthwiseLine& line);
  void (*depthwise_halves)(const DepthwiseLine& line);
  void (*pair_pixels)(const PixelPairs& row);
  void (*slide_over_floats)(const SlidingRows& rows);

  // In these three, a tile's 36 positions are `position_step` bytes apart.
  /// Transforms `count` channels, from `first` on, of a tile's 36 pixels. It writes whole vectors.
  void (*winograd_inputs)(const float* const* pixels, int64_t first, int64_t count, std::byte* to,
                          int64_t position_step);
  /// Writes one row of six positions for `count` filters, a multiple of a vector, given their 9
  /// taps.
  void (*winograd_filters)(const float* const* taps, int64_t row, int64_t count, std::byte* to,
                           int64_t position_step);
  /// Turns a panel's sums for neighbouring tiles into four rows of pixels, each as wide as a panel.
  void (*winograd_outputs)(const std::byte* sums, int64_t position_step, int64_t tiles,
                           std::byte* to, int64_t row_step);

  void (*pool)(const WindowRow& row, const PoolRow& pool);
  void (*resize)(const ResizeRow& row);
  /// By the number of vectors less one.
  void (*multiply_sparse[most_sparse_vectors])(const SparseTile& tile);
};

struct ConvCodeKernels {
  /// It is null on a level that has no instruction for the products of four bytes.
  void (*slide_over_codes)(const SlidingRows& rows);
};

OPSMITH_DISPATCH(ConvKernels, conv_kernels)
OPSMITH_DISPATCH_FILE(ConvCodeKernels, conv_code_kernels, conv_codes)

}  // namespace opsmith
