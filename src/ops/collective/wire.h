#pragma once

// The form in which terms and their sums travel.
//
// A message holds a block of a matrix as tiles, row by row, each row padded to whole tiles. Ranks
// and threads divide work by tile.

#include <cstdint>
#include <string>
#include <vector>

#include "base/arithmetic.h"
#include "base/check.h"
#include "base/rows.h"
#include "kernels/collective/kernels.h"

namespace opsmith::ops::collective {

/// Some tiles of a block `width` wide, whose first column is `column` of the matrix.
struct Tiles {
  static Tiles of(const Rows& block, int64_t column = 0) {
    return {block.width, column, 0, block.count * divide_up(block.width, tile_columns)};
  }
  /// One of `parts` nearly equal shares.
  Tiles share(int parts, int part) const {
    return {width, column, first + part_start(last - first, parts, part),
            first + part_start(last - first, parts, part + 1)};
  }

  int64_t width;
  int64_t column;
  int64_t first;
  int64_t last;
};

/// In each method, an address of tiles is that of `tiles.first`, and `Rows` are the whole block.
class Wire {
 public:
  /// Terms travel as they are, and sums as the output holds them.
  Wire(const Context& context, DType terms, DType sums);
  /// For float32 terms of `n` columns.
  Wire(const Check& check, const Context& context, const Compression& compression, int64_t n,
       DType sums);

  bool compressed() const { return format_ != NumberFormat::float32; }
  int64_t term_tile_bytes() const { return tile_bytes(terms_); }
  int64_t sum_tile_bytes() const { return tile_bytes(sums_); }
  /// What ranks have to agree on, beside the output.
  std::string description() const;

  void encode(const Tiles& tiles, const Rows& terms, std::byte* to) const;
  void sum(const Tiles& tiles, const Terms& terms, std::byte* to) const;
  void decode(const Tiles& tiles, const std::byte* sums, const Rows& out) const;
  /// The last two in one, if it is not compressed.
  void sum_into(const Tiles& tiles, const Terms& terms, const Rows& out) const;

 private:
  int64_t tile_bytes(DType dtype) const {
    return compressed() ? compressed_tile_bytes : tile_columns * size_of(dtype);
  }
  TileCoding coding_from(int64_t column) const;

  const Context& context_;
  const CollectiveKernels& kernels_;
  DType terms_;
  DType sums_;
  NumberFormat format_ = NumberFormat::float32;
  std::vector<float> partial_scales_;
  std::vector<float> sum_scales_;
};

}  // namespace opsmith::ops::collective
