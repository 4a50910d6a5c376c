#pragma once

// What the matrix microkernels take.
//
// The right operand is cut into panels of a few vectors' width, and the left into tiles of up to
// six rows. A step multiplies one word of each left row by one row of words of the panel. A word
// is a float, a double, two int16 or four bytes, of consecutive k.

#include <cstddef>
#include <cstdint>

#include "base/rows.h"
#include "kernels/dispatch.h"
#include "opsmith/linear.h"
#include "simd/quads.h"

namespace opsmith {

inline constexpr int most_tile_rows = 6;
/// k is taken in stretches of this many steps. With AVX-512 a panel's stretch then outgrows the
/// first-level cache, but at half the length, reloading the sums cost a tenth of the speed.
inline constexpr int64_t stretch_steps = 256;

enum class Arithmetic : uint8_t {
  float32,
  float64,
  /// Signed left bytes times unsigned right codes, less their centre. Without an instruction for
  /// four bytes, both sides are widened to int16: summing byte products in pairs would saturate.
  bytes,
  /// The same for codes below 32, whose products a run of 32 cannot overflow in int16.
  nibbles,
};
inline constexpr int arithmetics = 4;

/// The order of codes in a packed panel, and how they are read. See weight_decoders.h.
enum class Coding : uint8_t {
  float32,
  float16,
  bfloat16,
  int8,
  int4,
  e4m3,
  e5m2,
  hifloat8,
  e2m1,
  table
};

/// A panel's scales and offsets: for each group of k, a row as wide as the panel.
struct PanelScales {
  const std::byte* scales;
  const std::byte* offsets;  ///< Or null.
  DType dtype;               ///< uint8 is e8m0.
  int64_t group_size;
};

/// A stretch of a packed panel.
struct StoredPanel {
  const uint32_t* words;
  int64_t first;  ///< Its first k, and how many it has. Both are multiples of 8.
  int64_t count;
  PanelScales scales;
  float shift;         ///< Added to every offset.
  const float* table;  ///< For `Coding::table`: the value of each code.
};

/// What an integer product needs to know of one left row over one run of k.
struct RunStart {
  uint32_t sums;  ///< Minus the codes' centre times the row, in the form that the run sums in.
  float total;    ///< The row's sum, which offsets multiply.
};

/// Adds to `sums` the product of some left rows with a stretch of a panel.
struct Tile {
  const std::byte* left;
  int64_t left_stride;  ///< All strides are in bytes.
  const std::byte* right;
  int64_t steps;
  std::byte* sums;
  int64_t sums_stride;
  bool overwrite;  ///< For floats: the sums are new, and are not read.
  /// Memory to prefetch meanwhile, moving by `ahead_step` every two steps.
  const std::byte* ahead;
  int64_t ahead_step;
  /// The same for one line every four steps.
  const std::byte* left_ahead;
  int64_t left_ahead_step;

  // For integers. A run lies within one group of scales.
  int64_t run_steps;
  const RunStart* starts;  ///< [run][row], with `starts_stride` entries from run to run.
  int64_t starts_stride;
  /// If there are scales, each run is scaled into float32 sums. Otherwise sums are int32.
  PanelScales scales;
  int64_t first_group;
  int64_t runs_per_group;
  int64_t runs_in_first_group;
  float factor;  ///< Multiplies every scale.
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

/// Writes some left rows times `right` to `sums`, which may be the caller's output.
struct Dots {
  const std::byte* left;
  int64_t rows;
  int64_t left_stride;
  int64_t stretch_stride;
  /// Floats with contiguous columns. With quads also int32: four int8, plus 128 if `mixed`.
  Block right;
  std::byte* sums;
  int64_t sums_stride;
};

/// What happens to finished sums, in this order. Null pointers skip a step.
struct Epilogue {
  DType sums = DType::float32;  ///< float32, int32, float64 or a complex type.
  const int32_t* row_zero_points =
      nullptr;  ///< Times `column_sums`, of the sums' type, is taken off.
  const void* column_sums = nullptr;
  const int32_t* integer_bias = nullptr;
  const float* row_scales = nullptr;
  const float* column_scales = nullptr;
  double alpha[2] = {1, 0};
  const float* inner_bias = nullptr;
  const float* outer_row_scales = nullptr;
  const float* outer_column_scales = nullptr;
  const float* bias = nullptr;
  double beta[2] = {0, 0};
  Rows addend{};
  float min = -__builtin_inff();
  float max = __builtin_inff();
  /// For an 8-bit output, which is scaled only by `column_scales`.
  Requantization requantization = Requantization::fp32;
  int32_t output_zero_point = 0;
  Rows out{};
  int64_t out_row = 0;  ///< Where in the product `out` begins.
  int64_t out_column = 0;
};

using TileKernel = void (*)(const Tile&);

struct GemmKernels {
  int64_t lanes;
  int64_t panel_columns;         ///< In 32-bit words.
  int64_t double_panel_columns;  ///< In doubles.
  simd::Quads quads;

  /// By arithmetic, and by the number of rows less one.
  TileKernel multiply[arithmetics][most_tile_rows];

  /// Writes `from` as rows of float32, or of its own type if that is wider, with zeros up to
  /// `columns`. int32 is copied as it is.
  void (*copy_block)(const Block& from, std::byte* to, int64_t stride, int64_t columns);
  /// Given a complex panel's numbers in every other row, writes the `count` rows between them.
  void (*complete_complex_panel)(DType dtype, std::byte* panel, int64_t count, bool conjugate_left,
                                 bool conjugate);
  /// Writes int8 [k, at most a panel's width] as the words of a packed int8 panel, signs and all.
  void (*gather_bytes)(const Block& from, uint32_t* words);

  /// Writes packed codes as a float32 panel, scaled.
  void (*expand_floats)(Coding coding, const StoredPanel& from, float* to);
  /// Writes `count` rows of packed words, each exclusive-ored with `flip`, as a panel of integers.
  void (*expand_integers)(Coding coding, const uint32_t* words, int64_t count, uint32_t flip,
                          uint32_t* to);
  /// A single left row needs each code once, so these decode in registers, at memory's speed.
  void (*multiply_float_row)(Coding coding, const StoredPanel& right, const float* left,
                             float* sums);
  void (*multiply_integer_row)(Coding coding, const Tile& tile);
  /// The same for floats [k, n] whose rows are contiguous.
  void (*multiply_strided_row)(const Block& right, const float* left, float* sums);
  void (*multiply_dots)(const Dots& dots);

  /// Writes `count` bytes, a multiple of 8, as left words for `coding`, and a start for each run.
  void (*arrange_bytes)(Coding coding, const int8_t* row, int64_t count, int64_t run,
                        int32_t centre, std::byte* to, RunStart* starts, int64_t starts_stride);

  /// Finishes `sums`, which it may overwrite, into the output from that row and column on.
  /// Rows of `sums` are padded to whole vectors.
  void (*finish)(const Epilogue& epilogue, const Rows& sums, int64_t first_row,
                 int64_t first_column);
};

OPSMITH_DISPATCH_EXTENDED(GemmKernels, gemm_kernels)

}  // namespace opsmith
