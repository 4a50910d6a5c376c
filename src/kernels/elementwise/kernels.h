#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/dispatch.h"
#include "kernels/elementwise/codec.h"
#include "opsmith/elementwise.h"

namespace opsmith {

/// Contiguous rows. Only the output's are written.
struct Strip {
  std::byte* data;
  int64_t stride;  ///< In bytes.
  RealFormat format;
  bool repeated = false;  ///< Each row is one element, repeated.

  OPSMITH_INLINE std::byte* row(int64_t r) const { return data + r * stride; }
};

struct MapRows {
  Strip out;
  Strip in[3];
  int64_t rows;
  int64_t count;
  float min;
  float max;
  float alpha;
};

/// One row of a layer or RMS norm. A null pointer leaves its step out.
struct NormRow {
  const float* x;
  const float* residual;
  const float* weight;
  const float* bias;
  float* sum;  ///< Where x + residual goes, if there is a residual.
  float* out;
  int64_t count;
  float epsilon;
  bool centres;
};

struct ElementwiseKernels {
  /// For floats of one type.
  void (*unary)(Unary function, const MapRows& mapping);
  /// In these two, all formats are of the output's kind.
  void (*binary)(Binary function, const MapRows& mapping);
  void (*multiply_add)(const MapRows& mapping);
  /// `count` is of pairs.
  void (*complex_multiply)(const MapRows& mapping);
  void (*convert)(const MapRows& mapping);
  /// For codes that keep their quantization. The bounds are unsigned, as after a flip.
  void (*clamp_codes)(uint8_t low, uint8_t high, const MapRows& mapping);
  void (*look_up)(const uint8_t* table, const MapRows& mapping);

  /// `reduction` is not the mean. Writes one result for each row, `out_step` apart.
  void (*reduce_rows)(Reduction reduction, const Strip& x, int64_t rows, int64_t count, float* out,
                      int64_t out_step);
  /// Writes one result for each column, taking the rows in order.
  void (*reduce_columns)(Reduction reduction, const Strip& x, int64_t rows, int64_t count,
                         float* out);
  /// For floats of one type. `buffer` has room for a row, unless they are float32.
  void (*softmax)(const MapRows& mapping, float* buffer);

  void (*normalize_row)(const NormRow& row);
  /// For rows with no gaps: each column's mean, and the sum of its squares about that.
  void (*column_moments)(const float* x, int64_t rows, int64_t count, float* means, float* squares);
  /// out = (x - centre) * factor + bias, where `terms` has a row of each of those three.
  void (*normalize_columns)(const float* x, int64_t rows, int64_t count, const float* terms,
                            float* out);
};

OPSMITH_DISPATCH(ElementwiseKernels, elementwise_kernels)

}  // namespace opsmith
