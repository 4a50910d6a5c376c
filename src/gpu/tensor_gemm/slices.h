#pragma once

// Bringing an operand's slices to shared memory.
//
// There a slice is a list of lines of 128 bytes, each of which is contiguous in the operand too.
// A k-major operand has one line for each row. An mn-major one has a panel of 64 lines for each 64
// rows, whose line j holds those rows' elements at step j along k.

#include "gpu/dialect.h"

#include "gpu/tensor_gemm/arguments.h"
#include "gpu/tensor_gemm/instructions.h"
#include "gpu/threads.h"

namespace opsmith::gpu {

inline constexpr int line_chunks = slice_bytes / copy_bytes;
inline constexpr int panel_lines = 64;
/// One instruction multiplies this many bytes of each row.
inline constexpr int step_bytes = 32;
inline constexpr int slice_steps = slice_bytes / step_bytes;

/// Where chunk `chunk` of a line lies. Swizzling puts the same chunk of eight lines in different
/// banks, and this is the pattern that the warpgroup instructions expect.
OPSMITH_DEVICE uint32_t place_in_slice(int line, int chunk) {
  return line * slice_bytes + (chunk ^ line % line_chunks) * copy_bytes;
}

/// One thread's part in copying the slices of `tile_rows` rows. What lies outside the matrix
/// arrives as zeros.
template <class Element, Major major, int tile_rows>
class SliceCopier {
  static constexpr int element_bytes = sizeof(Element);
  static constexpr int lines_at_once = block_threads / line_chunks;
  static_assert(major == Major::k || panel_lines * element_bytes == slice_bytes);

 public:
  static constexpr int depth = slice_bytes / element_bytes;

  OPSMITH_DEVICE SliceCopier(const Matrices& matrices, int64_t number, int64_t first_row,
                             int64_t rows)
      : line_stride_((major == Major::k ? matrices.row_stride : matrices.column_stride) *
                     element_bytes),
        rows_(static_cast<int>(rows - first_row < tile_rows ? rows - first_row : tile_rows)),
        from_(matrices.data +
              (number * matrices.batch_stride + first_row * matrices.row_stride) * element_bytes +
              first_line() * line_stride_ + int64_t{chunk()} * copy_bytes) {}

  /// Starts to copy the next slice, from which on `left` columns remain.
  OPSMITH_DEVICE void start(uint32_t slice, int64_t left) {
    const uint32_t to = slice + place_in_slice(first_line(), chunk());
    if (rows_ == tile_rows && left >= depth) {
#pragma unroll
      for (int line = 0; line < tile_rows; line += lines_at_once)
        start_copy(to + line * slice_bytes, source_of(line));
    } else {
      const int columns = static_cast<int>(left < depth ? left : depth);
#pragma unroll
      for (int line = 0; line < tile_rows; line += lines_at_once)
        start_copy(to + line * slice_bytes, source_of(line), valid_bytes(line, columns));
    }
    from_ += major == Major::k ? slice_bytes : depth * line_stride_;
  }

 private:
  OPSMITH_DEVICE static int first_line() { return threadIdx.x / line_chunks; }
  OPSMITH_DEVICE static int chunk() { return threadIdx.x % line_chunks; }

  // These two count `line` from the thread's first.

  OPSMITH_DEVICE const std::byte* source_of(int line) const {
    if constexpr (major == Major::k) return from_ + line * line_stride_;
    return from_ + line % panel_lines * line_stride_ + line / panel_lines * int64_t{slice_bytes};
  }

  OPSMITH_DEVICE int valid_bytes(int line, int columns) const {
    const bool inside = major == Major::k ? first_line() + line < rows_
                                          : first_line() + line % panel_lines < columns;
    const int elements = major == Major::k ? columns : rows_ - line / panel_lines * panel_lines;
    const int bytes = elements * element_bytes - chunk() * copy_bytes;
    return !inside || bytes < 0 ? 0 : bytes < copy_bytes ? bytes : copy_bytes;
  }

  int64_t line_stride_;
  int rows_;
  const std::byte* from_;
};

}  // namespace opsmith::gpu
