#pragma once

// The matrix microkernel for a left operand that is never laid out: row r is made of segments, each
// at a fixed distance from that row's own address. A convolution's rows are its output pixels.

#include <cstddef>
#include <cstdint>

#include "kernels/gemm/kernels.h"

namespace opsmith {

/// What a step's word holds.
enum class Words : uint8_t {
  floats,
  quads,   ///< Left bytes as the level's `Quads` wants them, and signed right ones.
  halves,  ///< int16 on both sides.
};

struct RowSegment {
  int64_t left;   ///< In bytes from the row.
  int64_t right;  ///< In steps.
  int64_t steps;
};

struct IndirectTile {
  const std::byte* left;
  const int64_t* rows;  ///< In bytes from `left`.
  const RowSegment* segments;
  const RowSegment* segments_end;
  const uint32_t* right;  ///< A column of a panel.
  const uint32_t* start;  ///< For integers: what each row's sums begin with.
  float* sums;            ///< Rows as wide as a panel.
  bool overwrite;
  const std::byte* ahead;  ///< Memory to prefetch, moving by `ahead_step` at every step.
  int64_t ahead_step;
};

/// Consecutive k of a panel of packed 8-bit codes, from any k on.
struct CodeSegment {
  const uint32_t* panel;
  int64_t first;
  int64_t count;
  int32_t centre;
};

inline constexpr int most_panel_vectors = 4;

struct IndirectKernels {
  /// By words, for 2, 4 or 6 rows, and by the number of vectors less one.
  void (*multiply[3][most_tile_rows / 2][most_panel_vectors])(const IndirectTile&);

  /// Writes the codes less their centre as whole steps, with zeros to fill the last. Halves may
  /// write one step more. Quads need a centre of 128, and take `left_zero` times each column's sum
  /// off `start`.
  void (*expand_codes)(Words words, const CodeSegment& codes, uint32_t left_zero, uint32_t* to,
                       uint32_t* start);
  /// The same as a panel of floats, for codes from k = 0 on.
  void (*expand_codes_to_floats)(const CodeSegment& codes, float* to);
  /// Writes bytes, exclusive-ored with `flip`, as the left words. Except for quads, `zero` is taken
  /// off.
  void (*arrange_codes)(Words words, const uint8_t* from, int64_t count, uint8_t flip, int32_t zero,
                        std::byte* to);
  /// Expanded quads are shuffled within each vector, so a tile cannot start in the middle of one.
  bool quads_need_whole_vectors;
};

OPSMITH_DISPATCH_EXTENDED(IndirectKernels, indirect_kernels)

}  // namespace opsmith
