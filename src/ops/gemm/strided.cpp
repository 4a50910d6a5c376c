#include "ops/gemm/strided.h"

#include <algorithm>
#include <cstring>

#include "base/check.h"
#include "ops/gemm/byte_left.h"

namespace opsmith::products {
namespace {

bool sums_in_doubles(DType dtype) { return dtype == DType::float64 || dtype == DType::complex128; }
int64_t reals_per_element(DType dtype) { return is_complex(dtype) ? 2 : 1; }

Block part_of(const Block& whole, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  return {whole.data + row * whole.row_stride + column * whole.column_stride,
          std::min(rows, whole.rows - row),
          std::min(columns, whole.columns - column),
          whole.row_stride,
          whole.column_stride,
          whole.dtype};
}

Region region_of(const Block& block) {
  const int64_t size = size_of(block.dtype);
  if (block.column_stride == size)
    return {block.data, block.rows, block.columns * size, block.row_stride};
  if (block.row_stride == size)
    return {block.data, block.columns, block.rows * size, block.column_stride};
  return {};
}

}  // namespace

Block block_of(const ConstView& matrix) {
  return {matrix.as<std::byte>(), matrix.size(0),        matrix.size(1),
          matrix.byte_stride(0),  matrix.byte_stride(1), matrix.dtype()};
}

Block transposed(const Block& block) {
  return {block.data,          block.columns,    block.rows,
          block.column_stride, block.row_stride, block.dtype};
}

Product float_product(const Block& a, const Block& b) {
  const int64_t reals = reals_per_element(a.dtype);
  return {sums_in_doubles(a.dtype) ? Arithmetic::float64 : Arithmetic::float32, a.rows,
          b.columns * reals, a.columns * reals};
}

std::optional<Rows> StridedLeft::as_is() const {
  const int64_t size = size_of(matrix_.dtype);
  if (size == 2 || matrix_.column_stride != size || depth_ != matrix_.columns) return std::nullopt;
  return Rows{const_cast<std::byte*>(matrix_.data), matrix_.rows, matrix_.columns,
              matrix_.row_stride, matrix_.dtype};
}

void StridedLeft::pack(int64_t first_row, int64_t count, const LeftRows& to) const {
  const int64_t stretch = stretch_steps(kernels_) / reals_per_element(matrix_.dtype);
  // Follow the operand's memory: along each row, or down several of them at once.
  const int64_t group = matrix_.column_stride == size_of(matrix_.dtype) ? 1 : 16;
  for (int64_t row = 0; row < count; row += group) {
    std::byte* next = to.from_row(row).data;
    for (int64_t first = 0; first < depth_; first += stretch, next += to.stretch_stride) {
      kernels_.copy_block(
          part_of(matrix_, first_row + row, std::min(group, count - row), first, stretch), next,
          to.row_stride, std::min(stretch, depth_ - first));
    }
  }
}

StridedRight::StridedRight(const GemmKernels& kernels, const Block& matrix, bool conjugate_left,
                           bool conjugate)
    : kernels_(kernels),
      matrix_(matrix),
      conjugate_left_(conjugate_left),
      conjugate_(conjugate),
      panel_columns_(
          (sums_in_doubles(matrix.dtype) ? kernels.double_panel_columns : kernels.panel_columns) /
          reals_per_element(matrix.dtype)) {}

Block StridedRight::part(int64_t panel, int64_t first_step, int64_t steps) const {
  const int64_t reals = reals_per_element(matrix_.dtype);
  return part_of(matrix_, first_step / reals, steps / reals, panel * panel_columns_,
                 panel_columns_);
}

void StridedRight::prepare(int64_t panel, int64_t first_step, Tile& tile, std::byte* buffer) const {
  const Block block = part(panel, first_step, tile.steps);
  const int64_t row_bytes = panel_columns_ * std::max<int64_t>(size_of(block.dtype), 4);
  kernels_.copy_block(block, buffer, row_bytes * reals_per_element(block.dtype), panel_columns_);
  if (is_complex(block.dtype))
    kernels_.complete_complex_panel(block.dtype, buffer, block.rows, conjugate_left_, conjugate_);
  tile.right = buffer;
}

Region StridedRight::upcoming(int64_t panel, int64_t first_step, int64_t steps) const {
  return region_of(part(panel, first_step, steps));
}

bool StridedRight::multiply_row(int64_t first, int64_t last, Tile tile) const {
  const int64_t size = size_of(matrix_.dtype);
  const bool by_columns = matrix_.row_stride == size;
  if (!is_kernel_float(matrix_.dtype) || (!by_columns && matrix_.column_stride != size))
    return false;
  kernels_.multiply_strided_row(
      part_of(matrix_, 0, matrix_.rows, first * panel_columns_, (last - first) * panel_columns_),
      by_columns, reinterpret_cast<const float*>(tile.left), reinterpret_cast<float*>(tile.sums));
  return true;
}

Block ByteRight::part(int64_t panel, int64_t first_step, int64_t steps) const {
  const int64_t depth = values_per_step(kernels_, Coding::int8);
  const int64_t size = size_of(matrix_.dtype);
  return part_of(matrix_, first_step * depth / size, steps * depth / size,
                 panel * kernels_.panel_columns, kernels_.panel_columns);
}

void ByteRight::prepare(int64_t panel, int64_t first_step, Tile& tile, std::byte* buffer) const {
  const Block block = part(panel, first_step, tile.steps);
  const int64_t row_bytes = 4 * kernels_.panel_columns;
  const int64_t word_rows = tile.steps * values_per_step(kernels_, Coding::int8) / 4;
  std::byte* words = buffer + tile.steps * row_bytes;
  if (block.dtype == DType::int8) {
    kernels_.gather_bytes(block, reinterpret_cast<uint32_t*>(words));
  } else {
    kernels_.copy_block(block, words, row_bytes, kernels_.panel_columns);
    std::memset(words + block.rows * row_bytes, 0, (word_rows - block.rows) * row_bytes);
  }
  kernels_.expand_integers(Coding::int8, reinterpret_cast<uint32_t*>(words), word_rows, 0x80808080,
                           reinterpret_cast<uint32_t*>(buffer));
  tile.right = buffer;
}

Region ByteRight::upcoming(int64_t panel, int64_t first_step, int64_t steps) const {
  return region_of(part(panel, first_step, steps));
}

}  // namespace opsmith::products
