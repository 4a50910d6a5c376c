#pragma once

// A convolution's output is made a band at a time: a rectangle of one image. If its input needs
// padding or another type, the band's part is staged in the cache first. That copy is the size of
// the part, where an im2col buffer would be that times the taps.

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/gemm/indirect.h"
#include "ops/conv/geometry.h"
#include "ops/gemm/packed_weights.h"

namespace opsmith::ops::conv {

/// An ordinary convolution, or a phase of a transposed one. Both views are contiguous.
struct Pass {
  ConstView x;  ///< Floats, or 8-bit codes.
  /// For codes: each image's zero point and scale, or if `scales` is null one zero point for all.
  const int32_t* zero_points;
  const float* scales;
  const gemm::PackedWeights& weights;
  int64_t filter_width;
  int64_t groups;
  Axis rows;
  Axis columns;
  View out;
  const Epilogue& epilogue;  ///< For rows that are all the pixels of `out`.

  bool integers() const { return zero_points != nullptr; }
  /// As if int8 codes were uint8 ones 128 higher.
  int32_t unsigned_zero(int64_t image) const {
    return zero_points[scales != nullptr ? image : 0] + (x.dtype() == DType::int8 ? 128 : 0);
  }
  /// For sums whose rows are the outputs from this one on, along its row.
  Epilogue epilogue_at(int64_t image, int64_t row, int64_t column) const;
};

struct Band {
  int64_t image;
  int64_t row;
  int64_t rows;
  int64_t column;
  int64_t columns;
};

class Bands {
 public:
  /// Bands have about `pixels` outputs, or fewer if their staged input would pass `room` bytes.
  /// `pads` is false for kernels that leave out the taps that fall outside.
  Bands(const Pass& pass, Isa isa, Words words, bool pads, int64_t pixels, int64_t room);

  int64_t count() const { return pass_.x.size(0) * down_ * across_; }
  Band operator[](int64_t number) const;
  /// The memory from the first to the last input pixel of a band, if there is such a band.
  std::span<const std::byte> input_of(int64_t number) const;
  int64_t most_pixels() const { return rows_ * columns_; }
  int64_t most_columns() const { return columns_; }

  bool staged() const { return staged_; }
  int64_t staged_bytes() const { return staged_ ? slots() * row_bytes() + 4 : 0; }
  /// Returns where the first tap of the band's first pixel is, having staged it if need be.
  const std::byte* open(const Band& band, std::byte* buffer) const;

  // Distances in bytes, wherever `open` points.
  int64_t element_bytes() const {
    return words_ == Words::floats ? 4 : words_ == Words::halves ? 2 : 1;
  }
  int64_t pixel_bytes() const { return pass_.x.size(3) * element_bytes(); }
  int64_t row_bytes() const { return (staged_ ? width() : pass_.columns.inputs) * pixel_bytes(); }
  int64_t tap_row_bytes() const { return (staged_ ? pitch() : pass_.rows.dilation) * row_bytes(); }

 private:
  int64_t width() const { return std::max<int64_t>(pass_.columns.span(columns_), 0); }
  /// Staged rows from one tap to the next. Those that a long dilation skips are not kept.
  int64_t pitch() const {
    return std::min(pass_.rows.dilation, (rows_ - 1) * pass_.rows.stride + 1);
  }
  int64_t slots() const {
    return std::max<int64_t>((rows_ - 1) * pass_.rows.stride + (pass_.rows.taps - 1) * pitch() + 1,
                             0);
  }
  void stage_row(const Band& band, int64_t input_row, std::byte* to) const;

  const Pass& pass_;
  Isa isa_;
  Words words_;
  bool staged_;
  int64_t rows_, columns_;
  int64_t down_, across_;
};

void convolve_densely(const Context& context, const Pass& pass);
/// For one input and one output channel in each group.
void convolve_depthwise(const Context& context, const Pass& pass);

}  // namespace opsmith::ops::conv
