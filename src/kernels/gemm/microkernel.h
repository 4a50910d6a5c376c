#pragma once

// What a matrix microkernel is given, and how it describes itself. docs/microkernels.md is the
// guide to writing one.
//
// The right operand is cut into panels of NR columns, and the left into tiles of MR rows. A step
// multiplies one word of each left row by one row of words of the panel.

#include <cstddef>
#include <cstdint>

#include "base/inline.h"

namespace opsmith {

struct FusedEpilogue;

/// What a word holds: one value, or several of consecutive k.
enum class Words : uint8_t {
  floats,
  doubles,
  bfloat16_pairs,
  /// Two int16. Of each four k, the first word has the even ones and the second the odd ones,
  /// because that is how shifts take a packed word of four bytes apart.
  halves,
  unsigned_bytes,  ///< Four unsigned bytes on the left, and four signed ones on the right.
  signed_bytes,
};

OPSMITH_INLINE constexpr int64_t word_bytes(Words words) { return words == Words::doubles ? 8 : 4; }
OPSMITH_INLINE constexpr int64_t values_per_word(Words words) {
  return words >= Words::unsigned_bytes ? 4 : words >= Words::bfloat16_pairs ? 2 : 1;
}

/// A column of tiles: some left rows, times a stretch of one panel. All strides are in bytes.
struct Tiles {
  const std::byte* left;
  int64_t left_stride;
  int64_t rows;
  const std::byte* right;
  int64_t steps;

  /// The sums of earlier stretches, to be added, or null.
  const std::byte* earlier;
  int64_t earlier_stride;
  /// Where the sums go, unless there is an epilogue.
  std::byte* sums;
  int64_t sums_stride;
  /// If this is not null, the sums go through it, as its rows and columns from these on.
  const FusedEpilogue* epilogue;
  int64_t row;
  int64_t column;

  /// Memory to prefetch meanwhile. It moves by `ahead_step` every two steps.
  const std::byte* ahead;
  int64_t ahead_step;
  /// How far from each tile's first row lies a left row to prefetch.
  int64_t left_ahead;

  // A scaled microkernel sums each run of steps in integers, and then adds it to float32 sums.
  int64_t run_steps;    ///< It is even. The last run may be shorter.
  const float* scales;  ///< [run][NR].
  /// If these are not null, each row also gains the sum over runs of its total times their shift.
  const float* shifts;  ///< [run][NR].
  const float* totals;  ///< [row][run].
  int64_t totals_stride;
};

using TileFunction = void (*)(const Tiles&);

struct Microkernel {
  Words words;
  /// Whether a scaled microkernel keeps a run's sums in int16, which limits the run's length.
  bool sums_in_int16;
  /// Whether each column's words of two steps lie together, so no packed panel is read in place.
  bool pairs_steps;
  int64_t rows;           ///< MR.
  int64_t columns;        ///< NR.
  int64_t lanes;          ///< The columns in one vector.
  int64_t stretch_steps;  ///< KC: how many steps to take between two visits to a tile's sums.
  /// Entry i is the best function for i + 1 rows, up to MR. Each takes any number of rows.
  const TileFunction* by_rows;
  /// Entry i multiplies only i + 1 vectors of a panel, from where `right` points. It may be null.
  const TileFunction* by_vectors;
};

}  // namespace opsmith
