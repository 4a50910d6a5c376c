#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/dispatch.h"
#include "opsmith/collective.h"

namespace opsmith {

/// The same stretch of each rank's data.
struct Terms {
  const std::byte* first;
  int64_t stride;  ///< In bytes.
  int64_t count;
};

/// How a stretch of a row is compressed. For int8, the scales are those of its columns.
struct TileCoding {
  NumberFormat format;
  const float* partial_scales;
  const float* sum_scales;
};

/// `count` is in elements. A compressed tile is its codes and then, for fp8, a float32 scale.
struct CollectiveKernels {
  /// Adds in order. `out` may be one of the terms.
  void (*sum)(const Terms& terms, DType dtype, int64_t count, std::byte* out, DType out_dtype);
  void (*compress)(const TileCoding& coding, const float* values, int64_t count, std::byte* tiles);
  void (*sum_compressed)(const TileCoding& coding, const Terms& terms, int64_t count,
                         std::byte* tiles);
  void (*expand)(const TileCoding& coding, const std::byte* tiles, int64_t count, std::byte* out,
                 DType out_dtype);
};

OPSMITH_DISPATCH(CollectiveKernels, collective_kernels)

}  // namespace opsmith
