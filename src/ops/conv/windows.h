#pragma once

// A convolution as a matrix product: left row p is the window of output pixel p. Windows are
// gathered a block at a time into a worker's own memory, so the whole im2col matrix never exists.
// Gathering costs about as much as multiplying by two or three output channels.

#include <memory>
#include <vector>

#include "ops/conv/geometry.h"
#include "ops/gemm/left.h"

namespace opsmith::ops::conv {

struct Windows {
  std::shared_ptr<const gemm::RowSource> source;
  /// There are none if every pixel takes the whole filter. Otherwise each is a rectangle of outputs
  /// that take the same taps: a phase of a transposed convolution, or the part of a dilated one
  /// whose other taps fall outside the image.
  std::vector<gemm::Part> parts;
};

/// `x` is contiguous. Outside the image, a window of codes holds their zero point.
Windows windows_of(Isa isa, const Array& x, const gemm::CodeMeaning& meaning, const Dims& out,
                   const Convolution& convolution);

}  // namespace opsmith::ops::conv
