#pragma once

// The kernels of matrix products. They are in four tables, so that a level that only adds an
// instruction compiles only the table that gains from it.

#include <cstddef>
#include <cstdint>

#include "base/half.h"
#include "kernels/dispatch.h"
#include "kernels/gemm/epilogue_steps.h"
#include "kernels/gemm/microkernel.h"
#include "opsmith/number_formats.h"

namespace opsmith {

/// A panel's scales and offsets: for each group of k, a row as wide as the panel.
struct PanelScales {
  const std::byte* scales;
  const std::byte* offsets;  ///< Or null.
  DType dtype;               ///< uint8 is e8m0, and int8 has factors.
  int64_t group_size;
  bool adds_offsets;
  /// For each 2 to the `factor_shift` groups, a row for their scales, and one for any offsets.
  const Float16* factors;
  int factor_shift;
};

/// A stretch of a panel of packed weights.
struct StoredPanel {
  NumberFormat packed_as;
  const uint32_t* words;
  const uint32_t* highs;  ///< Under `CodeOrder::split_planes`, the other bits from k = 0 on.
  int64_t first;          ///< Its first k, and how many it has. Both are multiples of 8.
  int64_t count;
  PanelScales scales;
  float shift;         ///< Added to every offset.
  const float* table;  ///< If this is not null, it has the value of each 8-bit code.
};

/// Part of a matrix with any strides.
struct Block {
  const std::byte* data;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
  DType dtype;
};

/// Writes a few left rows times `right`, whose columns are contiguous, to `sums`.
struct Dots {
  const std::byte* left;
  int64_t rows;
  int64_t left_stride;
  Block right;
  std::byte* sums;
  int64_t sums_stride;
};

struct FloatKernels {
  Microkernel float32;
  Microkernel float64;

  /// Writes `from` as rows of float32, or of its own type if that is wider, with zeros up to
  /// `columns`. int32 is copied as it is.
  void (*copy_block)(const Block& from, std::byte* to, int64_t stride, int64_t columns);
  /// Given a complex panel's numbers in every other row, writes the `count` rows between them.
  void (*complete_complex_panel)(DType dtype, std::byte* panel, int64_t count, bool conjugate_left,
                                 bool conjugate);
  /// Writes int8 [k, at most a panel's width] as the words of a packed int8 panel.
  void (*gather_bytes)(const Block& from, uint32_t* words);

  /// Adds to `sums` one float32 row times floats [k, n] whose rows are contiguous.
  void (*multiply_strided_row)(const Block& right, const float* left, float* sums);
  void (*multiply_dots)(const Dots& dots);

  /// Takes a block through any steps, in a pass for each.
  void (*finish)(const EpilogueStep* steps, int64_t count, const SumsBlock& block);
  /// Takes float32 or int32 sums through the epilogue, as its rows and columns from these on.
  void (*finish_fused)(const FusedEpilogue& epilogue, const Rows& sums, int64_t row,
                       int64_t column);
};

/// Packed weights of any format, times float32.
struct DecodingKernels {
  /// Writes the codes as a float32 panel, scaled.
  void (*expand_floats)(const StoredPanel& from, float* to);
  /// Adds one left row times the panel to `sums`. A single row needs each code once, so this
  /// decodes in registers, at memory's speed.
  void (*multiply_row)(const StoredPanel& right, const float* left, float* sums);
};

/// One left row times a whole panel of packed integers, which are decoded in registers.
struct IntegerRow {
  StoredPanel right;  ///< If it has no scales, the sums are int32.
  /// For 8-bit codes, in the words of the microkernel that would take more rows. 4-bit codes are
  /// read as unsigned, so they take signed bytes.
  const std::byte* left;
  Words words;
  int64_t run;  ///< In k. It divides the group size, and is at most 32 where sums are int16.
  const float* totals;  ///< The row's sum over each run, if there are offsets or a shift.
  std::byte* sums;
};

/// Under `scales_by_block`, so many columns of a left row share a scale.
inline constexpr int64_t input_block = 32;

/// What a block product needs to know of one run of one left row.
struct RunTerms {
  int32_t start;  ///< The sum of its codes, times what the weights' codes lack as they are read.
  float scale;
  float total;  ///< The sum of its values.
};

/// A few left rows that have a scale for each run, times a stretch of a panel of packed integers,
/// which are decoded in registers. The products are added to `sums`.
struct BlockTile {
  StoredPanel right;      ///< It starts with a run.
  int64_t run;            ///< 16 or 32.
  const std::byte* left;  ///< From the stretch's first k on, as are the terms.
  int64_t left_stride;
  const RunTerms* terms;  ///< [run][row].
  int64_t terms_stride;
  std::byte* sums;
  int64_t sums_stride;
  /// Memory to prefetch meanwhile. It moves by `ahead_step` every eight k.
  const std::byte* ahead;
  int64_t ahead_step;
};

struct BlockKernel {
  Words words;     ///< Of the left rows: signed bytes or halves.
  int32_t centre;  ///< How much higher it reads a code than the code's signed integer.
  int64_t rows;
  void (*const* by_rows)(const BlockTile&);  ///< Entry i takes i + 1 rows.
};

struct IntegerKernels {
  Microkernel bytes;
  /// For right codes of which each pair adds up to at most 128 in size, such as those of int7.
  Microkernel small_bytes;
  Microkernel scaled_bytes;
  Microkernel scaled_small_bytes;
  Microkernel scaled_nibbles;

  /// Writes `count` rows of packed words as the steps that `kernel` reads.
  void (*expand_codes)(NumberFormat packed_as, const uint32_t* words, int64_t count,
                       const Microkernel& kernel, uint32_t* to);
  /// Writes each run's scales times `unit`, and if `shifts` is not null, its offsets times those.
  void (*expand_scales)(const StoredPanel& from, int64_t run, float unit, float* scales,
                        float* shifts);
  void (*multiply_row)(const IntegerRow& row);
  /// Null on a level that cannot multiply four bytes at once. The left rows are signed bytes, and
  /// `right` is int32 of four int8 each. Where `bytes` is for unsigned bytes, each of
  /// those int8 counts 128 more.
  void (*multiply_dots)(const Dots& dots);

  /// Writes a row of int8 or uint8 codes as left words, with zeros up to a multiple of 8. A change
  /// of signedness adds or takes off 128. `to` may be `from`, except for halves.
  void (*arrange_left)(const std::byte* from, int64_t count, bool is_signed, Words words,
                       std::byte* to);
  /// Returns the sum of `count` bytes, a multiple of 8, and writes that of each run to `totals`,
  /// unless that is null. A run has at most 256.
  int32_t (*sum_runs)(const std::byte* bytes, int64_t count, bool is_signed, int64_t run,
                      float* totals);

  BlockKernel blocks[4];  ///< For 4, 5, 6 and 8 bits.
  /// Quantizes whole blocks of floats to int8, and writes the terms of each run, `terms_stride`
  /// apart. Their `start` is `shift` times the sum of the codes.
  void (*quantize_blocks)(const float* values, int64_t count, int64_t run, int32_t shift,
                          std::byte* codes, RunTerms* terms, int64_t terms_stride);
};

struct BFloat16Kernels {
  /// It has no rows on a level without the instruction.
  Microkernel pairs;
};

OPSMITH_DISPATCH_FILE(FloatKernels, float_kernels, gemm_floats)
OPSMITH_DISPATCH_FILE(DecodingKernels, decoding_kernels, gemm_decoding)
OPSMITH_DISPATCH_FILE(IntegerKernels, integer_kernels, gemm_integers)
OPSMITH_DISPATCH_FILE(BFloat16Kernels, bfloat16_kernels, gemm_bfloat16)

}  // namespace opsmith
