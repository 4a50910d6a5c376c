#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/arguments.h"
#include "gpu/gemm/arguments.h"

namespace opsmith::gpu {

/// A block computes a tile of `d` that has this many rows, and 64, 128 or 256 columns.
inline constexpr int tensor_tile_rows = 128;
/// Operands come to shared memory in slices, which hold this many bytes of each row.
inline constexpr int slice_bytes = 128;
/// One copy moves this many bytes, so an operand's lines must start at multiples of it.
inline constexpr int copy_bytes = 16;

/// How many slices are in shared memory or on their way there. The two narrow tiles stay within
/// the 99 KB that every architecture has.
OPSMITH_INLINE constexpr int stages_for(int tile_columns) { return tile_columns == 128 ? 3 : 4; }

OPSMITH_INLINE constexpr int shared_bytes_for(int tile_columns) {
  return stages_for(tile_columns) * (tensor_tile_rows + tile_columns) * slice_bytes;
}

/// Which neighbours of an operand's element are next to it in memory: those along k, or those in
/// the operand's other rows. Only 16-bit operands may be the second kind.
enum class Major : uint8_t { k, mn };

struct TensorMultiply {
  Multiply product;
  /// Whether the rows of `c` and `d` are contiguous, and start at multiples of four elements.
  bool in_packets;
};

/// The side of the squares that a block packs.
inline constexpr int packed_tile = 64;

/// Copies a batch of matrices with any strides to one whose rows are contiguous.
struct PackOperand {
  Matrices from;
  Matrices to;
  int64_t batch;
  int64_t rows;
  int64_t columns;
};

}  // namespace opsmith::gpu
