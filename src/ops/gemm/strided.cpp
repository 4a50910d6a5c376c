#include "ops/gemm/strided.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "base/check.h"
#include "ops/common/contiguous.h"
#include "ops/gemm/byte_left.h"

namespace opsmith::ops::gemm {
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

Block columns_of(const FewRows& task, const Block& matrix, int64_t panel_columns) {
  return part_of(matrix, 0, matrix.rows, task.first * panel_columns,
                 (task.last - task.first) * panel_columns);
}

bool multiply_as_dots(const GemmKernels& kernels, const FewRows& task, const Block& right) {
  // With more rows, or too few steps to repay summing the lanes, it is faster to transpose.
  const int64_t most_rows = std::clamp<int64_t>(right.rows / 8, 1, 24);
  if (right.row_stride != size_of(right.dtype) || task.product_rows > most_rows) return false;
  const Tile& tile = task.tile;
  kernels.multiply_dots({tile.left, task.rows, tile.left_stride, task.stretch_stride, right,
                         tile.sums, tile.sums_stride});
  return true;
}

}  // namespace

Block block_of(const ConstView& matrix) {
  return {matrix.as<std::byte>(), matrix.size(0),        matrix.size(1),
          matrix.byte_stride(0),  matrix.byte_stride(1), matrix.dtype()};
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
  const int64_t stretch = stretch_steps / reals_per_element(matrix_.dtype);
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

bool StridedRight::multiply_few(const FewRows& task) const {
  if (!is_kernel_float(matrix_.dtype)) return false;
  const Block columns = columns_of(task, matrix_, panel_columns_);
  if (multiply_as_dots(kernels_, task, columns)) return true;
  if (task.product_rows > 1 || columns.column_stride != size_of(columns.dtype)) return false;
  kernels_.multiply_strided_row(columns, reinterpret_cast<const float*>(task.tile.left),
                                reinterpret_cast<float*>(task.tile.sums));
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

bool ByteRight::multiply_few(const FewRows& task) const {
  Block words = columns_of(task, matrix_, kernels_.panel_columns);
  if (words.dtype == DType::int8) {
    if (words.row_stride != 1 || words.rows % 4 != 0) return false;
    words = {words.data, words.rows / 4, words.columns, 4, words.column_stride, DType::int32};
  }
  if (kernels_.quads == simd::Quads::none || !multiply_as_dots(kernels_, task, words)) return false;
  const Tile& tile = task.tile;
  for (int64_t row = 0; row < task.rows; ++row) {
    uint32_t start = 0;
    for (int64_t run = 0; run * tile.run_steps < tile.steps; ++run)
      start += tile.starts[run * tile.starts_stride + row].sums;
    for (uint32_t& sum :
         std::span(reinterpret_cast<uint32_t*>(tile.sums + row * tile.sums_stride), words.columns))
      sum += start;
  }
  return true;
}

void multiply_bytes(const Context& context, const ConstView& a, const ConstView& b,
                    const Epilogue& epilogue, Pieces* pieces) {
  const GemmKernels& kernels = gemm_kernels(context.isa());
  const Contiguous rows(context, a, 1);
  Rows bytes = rows_of(rows);
  bytes.width *= size_of(a.dtype());
  bytes.dtype = DType::int8;
  const Product product =
      integer_product(kernels, Coding::int8, a.size(0), b.size(1), bytes.width, 0);
  multiply(context, product, ByteLeft(context.isa(), bytes, product, Coding::int8, 128),
           ByteRight(kernels, block_of(b)), epilogue, pieces);
}

}  // namespace opsmith::ops::gemm
