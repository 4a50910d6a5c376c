#include "ops/gemm/unpacked.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/loop_nest.h"
#include "ops/common/planned_copies.h"
#include "ops/gemm/left.h"

namespace opsmith::ops::gemm {
namespace {

int64_t reals_per_element(DType dtype) { return is_complex(dtype) ? 2 : 1; }

Block part_of(const Block& whole, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  return {whole.data + row * whole.row_stride + column * whole.column_stride,
          std::min(rows, whole.rows - row),
          std::min(columns, whole.columns - column),
          whole.row_stride,
          whole.column_stride,
          whole.dtype};
}

bool has_contiguous_columns(const Array& b) { return b.stride(b.rank() - 2) == 1; }

/// With more rows, or too few words to repay summing the lanes, it is faster to transpose `b`.
bool suits_dots(int64_t rows, const Array& b, int64_t words) {
  return has_contiguous_columns(b) && words > 0 && rows <= std::clamp<int64_t>(words / 8, 1, 24);
}

class StridedRight : public Right {
 public:
  /// A step takes `values_per_step` k, of which an element of the matrix holds
  /// `values_per_element`.
  StridedRight(Isa isa, const Microkernel& kernel, const Array& matrix, int64_t values_per_element)
      : kernels_(float_kernels(isa)),
        kernel_(kernel),
        matrix_(matrix),
        values_per_element_(values_per_element),
        panel_elements_(kernel.columns / reals_per_element(matrix.dtype())) {}

  Region upcoming(const Frame& frame, const PanelStretch& stretch) const override {
    const Block block = part(frame, stretch);
    const int64_t size = size_of(block.dtype);
    if (block.column_stride == size)
      return {block.data, block.rows, block.columns * size, block.row_stride};
    if (block.row_stride == size)
      return {block.data, block.columns, block.rows * size, block.column_stride};
    return {};
  }

 protected:
  Block part(const Frame& frame, const PanelStretch& stretch) const {
    const int64_t per_step = values_per_word(kernel_.words);
    return part_of(block_of(frame, matrix_, stretch.batch),
                   stretch.first_step * per_step / values_per_element_,
                   stretch.steps * per_step / values_per_element_, stretch.panel * panel_elements_,
                   panel_elements_);
  }

  Block columns_from(const Frame& frame, int64_t batch, int64_t first_panel, int64_t count) const {
    return part_of(block_of(frame, matrix_, batch), 0, INT64_MAX, first_panel * panel_elements_,
                   count);
  }

  const FloatKernels& kernels_;
  const Microkernel& kernel_;
  Array matrix_;
  int64_t values_per_element_;
  int64_t panel_elements_;
};

class StridedFloats final : public StridedRight {
 public:
  /// It takes care of conjugating both operands.
  StridedFloats(Isa isa, const Microkernel& kernel, const UnpackedProduct& operands)
      : StridedRight(isa, kernel, operands.b, reals_per_element(operands.b.dtype())),
        conjugate_left_(operands.conjugate_a),
        conjugate_(operands.conjugate_b) {}

  void prepare(const Frame& frame, const PanelStretch& stretch, Tiles& tiles,
               std::byte* buffer) const override {
    const Block block = part(frame, stretch);
    kernels_.copy_block(block, buffer,
                        kernel_.columns * word_bytes(kernel_.words) * values_per_element_,
                        panel_elements_);
    if (is_complex(block.dtype))
      kernels_.complete_complex_panel(block.dtype, buffer, block.rows, conjugate_left_, conjugate_);
    tiles.right = buffer;
  }

  bool worth_keeping() const override { return true; }

  void multiply_rows(const Frame& frame, int64_t batch, const LeftRows& left, int64_t first_panel,
                     const Rows& sums) const override {
    const Block columns = columns_from(frame, batch, first_panel, sums.width);
    if (has_contiguous_columns(matrix_))
      return kernels_.multiply_dots(
          {left.data, sums.count, left.stride, columns, sums.data, sums.stride});
    std::memset(sums.data, 0, sums.stride);
    kernels_.multiply_strided_row(columns, reinterpret_cast<const float*>(left.data),
                                  sums.at<float>(0));
  }

 private:
  bool conjugate_left_;
  bool conjugate_;
};

class StridedBytes final : public StridedRight {
 public:
  StridedBytes(Isa isa, const Microkernel& kernel, const Array& matrix)
      : StridedRight(isa, kernel, matrix, size_of(matrix.dtype())),
        integers_(integer_kernels(isa)) {}

  void prepare(const Frame& frame, const PanelStretch& stretch, Tiles& tiles,
               std::byte* buffer) const override {
    const Block block = part(frame, stretch);
    const int64_t row_bytes = 4 * kernel_.columns;
    const int64_t word_rows = stretch.steps * values_per_word(kernel_.words) / 4;
    const bool expands = kernel_.words == Words::halves || kernel_.pairs_steps;
    std::byte* words = expands ? buffer + stretch.steps * row_bytes : buffer;
    if (block.dtype == DType::int8) {
      kernels_.gather_bytes(block, reinterpret_cast<uint32_t*>(words));
    } else {
      kernels_.copy_block(block, words, row_bytes, kernel_.columns);
      std::memset(words + block.rows * row_bytes, 0, (word_rows - block.rows) * row_bytes);
    }
    if (expands) {
      integers_.expand_codes(NumberFormat::int8, reinterpret_cast<uint32_t*>(words), word_rows,
                             kernel_, reinterpret_cast<uint32_t*>(buffer));
    }
    tiles.right = buffer;
  }

  void multiply_rows(const Frame& frame, int64_t batch, const LeftRows& left, int64_t first_panel,
                     const Rows& sums) const override {
    const Block bytes = columns_from(frame, batch, first_panel, sums.width);
    const Block words{bytes.data,          bytes.rows * values_per_element_ / 4,
                      bytes.columns,       4,
                      bytes.column_stride, DType::int32};
    integers_.multiply_dots({left.data, sums.count, left.stride, words, sums.data, sums.stride});
  }

 private:
  const IntegerKernels& integers_;
};

void add_float_product(Planner& planner, const UnpackedProduct& operands, Epilogue epilogue) {
  const auto& [a, b] = std::tie(operands.a, operands.b);
  const FloatKernels& kernels = float_kernels(planner.isa());
  const int64_t reals = reals_per_element(a.dtype());
  const Microkernel& kernel = size_of(a.dtype()) / reals == 8 ? kernels.float64 : kernels.float32;
  const int64_t depth = a.size(a.rank() - 1) * reals;
  const bool one_row = operands.rows == 1 && depth > 0 && b.stride(b.rank() - 1) == 1;
  const Product product{
      .kernel = &kernel,
      .rows = operands.rows,
      .columns = operands.columns * reals,
      .depth = depth,
      .batch = operands.batch,
      .few_rows = is_kernel_float(b.dtype()) && (one_row || suits_dots(operands.rows, b, depth))};
  add_product(
      planner, product,
      float_left(planner.isa(), product, std::make_shared<MatrixSource>(a, operands.first_row)),
      std::make_shared<StridedFloats>(planner.isa(), kernel, operands), std::move(epilogue));
}

void add_byte_product(Planner& planner, const UnpackedProduct& operands,
                      std::vector<PlannedStep> steps, const StepOperand& out) {
  const IntegerKernels& kernels = integer_kernels(planner.isa());
  const Array rows = contiguous_input(planner, operands.a, operands.a.rank() - 1);
  const int last = rows.rank() - 1;
  Dims shape = rows.shape(), strides = rows.strides();
  shape[last] *= size_of(rows.dtype());
  for (int axis = 0; axis <= last; ++axis)
    strides[axis] = axis == last ? 1 : rows.byte_stride(axis);
  const Array bytes(rows.place, ConstView(nullptr, DType::int8, shape, strides));

  Product product{.kernel = &kernels.bytes,
                  .rows = operands.rows,
                  .columns = operands.columns,
                  .depth = shape[last],
                  .batch = operands.batch};
  product.few_rows = kernels.multiply_dots != nullptr && product.depth % 4 == 0 &&
                     suits_dots(operands.rows, operands.b, product.depth / 4);
  IntegerNeeds needs{product.few_rows ? Words::signed_bytes : kernels.bytes.words};
  // Where an instruction takes one side as unsigned, that side counts 128 more: the left in a tile,
  // and the right in dot products.
  if (kernels.bytes.words == Words::unsigned_bytes) {
    needs.totals = product.few_rows;
    needs.zero_points = product.sums_columns = !product.few_rows;
    steps.insert(steps.begin(), product.few_rows ? PlannedStep{{.kind = StepKind::add_left_totals,
                                                                .factor = {-128, 0}}}
                                                 : PlannedStep{{StepKind::subtract_zero_points}});
  }
  add_product(planner, product,
              integer_left(planner.isa(), product,
                           std::make_shared<MatrixSource>(bytes, operands.first_row), {}, needs),
              std::make_shared<StridedBytes>(planner.isa(), kernels.bytes, operands.b),
              {planner.isa(), DType::int32, std::move(steps), out});
}

}  // namespace

Array transposed(const Array& matrix) {
  return {matrix.place,
          permuted<const void>(matrix, matrix.rank() == 3 ? Dims{0, 2, 1} : Dims{1, 0})};
}

DType sums_of(DType operands) {
  if (is_kernel_float(operands)) return DType::float32;
  return operands == DType::int8 ? DType::int32 : operands;
}

void add_unpacked_product(Planner& planner, const UnpackedProduct& operands,
                          std::vector<PlannedStep> steps, const StepOperand& out) {
  const DType sums = sums_of(operands.a.dtype());
  if (sums == DType::int32) return add_byte_product(planner, operands, std::move(steps), out);
  add_float_product(planner, operands, {planner.isa(), sums, std::move(steps), out});
}

}  // namespace opsmith::ops::gemm
