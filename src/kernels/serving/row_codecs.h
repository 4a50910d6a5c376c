#pragma once

// Converting between float rows and the rows of a quantized table.

#include <cstdint>

#include "base/half.h"
#include "base/rows.h"
#include "kernels/dispatch.h"
#include "opsmith/quantize.h"

namespace opsmith {

/// Encoded rows, and where in each the header and the values start.
struct CodedRows {
  Rows rows;
  RowType type;
  int64_t header_offset;
  int64_t data_offset;
  bool round_tiny_scales_up = false;   ///< As in `QuantizeRowsOptions`.
  float fp8_limit = __builtin_inff();  ///< Greater magnitudes are encoded as this.
};

struct RowCodecKernels {
  /// Both work on rows [first, last). The width is that of `values`.
  void (*encode_rows)(const Rows& values, const CodedRows& out, int64_t first, int64_t last);
  void (*decode_rows)(const CodedRows& coded, const Rows& values, int64_t first, int64_t last);
  /// The same for 8-bit rows with a `WideRowHeader`.
  void (*encode_wide_rows)(const Rows& values, const CodedRows& out, int64_t first, int64_t last);
  void (*decode_wide_rows)(const CodedRows& coded, const Rows& values, int64_t first, int64_t last);
  /// To the nearest, with ties away from zero. A streamed output is written past the caches.
  void (*round_half_away)(const float* values, int64_t count, BFloat16* out, bool streamed);
  /// Whether no magnitude in those rows is above `limit`, or NaN.
  bool (*rows_within)(const Rows& values, int64_t first, int64_t last, float limit);
};

OPSMITH_DISPATCH(RowCodecKernels, row_codec_kernels)

}  // namespace opsmith
