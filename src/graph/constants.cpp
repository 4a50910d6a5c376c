#include "graph/constants.h"

#include <utility>

#include "base/file.h"
#include "base/prefetch.h"
#include "ops/formats/scaled_matrix.h"

namespace opsmith::graph {
namespace {

std::shared_ptr<std::byte> allocate_constant(int64_t bytes) {
  // Most large constants live only until they are packed. Pages of their own then go back to the
  // system, where the allocator would keep them.
  if (bytes >= 64 << 10) {
    Mapping pages = map_zeros(bytes);
    advise_huge_pages(pages.get(), bytes);
    return pages;
  }
  const auto buffer = std::make_shared<Buffer>(bytes);
  return {buffer, buffer->data()};
}

}  // namespace

Node node_of(Constant constant) {
  return {.op = Op::constant, .constant = std::make_shared<Constant>(std::move(constant))};
}

std::vector<ConstView*> arrays_of(Constant& constant) {
  if (!constant.matrix) return {&constant.array};
  std::vector<ConstView*> arrays{&constant.matrix->codes, &constant.matrix->scales,
                                 &constant.matrix->offsets};
  std::erase_if(arrays, [](const ConstView* array) { return !array->present(); });
  return arrays;
}

int64_t bytes_of(Constant constant) {
  int64_t bytes = 0;
  for (const ConstView* array : arrays_of(constant)) bytes += array->bytes();
  return bytes;
}

Constant allocated_like(Constant constant) {
  const auto memory = allocate_constant(bytes_of(constant) + 3 * cache_line);
  std::byte* next = memory.get();
  for (ConstView* array : arrays_of(constant)) {
    *array = {next, array->dtype(), array->shape()};
    next += round_up(array->bytes(), cache_line);
  }
  constant.owner = memory;
  return constant;
}

Constant new_array(DType dtype, const Dims& shape) {
  return allocated_like({.array = {nullptr, dtype, shape}});
}

Constant copy_of(const Context& context, Constant constant) {
  Constant copy = allocated_like(constant);
  const auto from = arrays_of(constant), to = arrays_of(copy);
  for (size_t i = 0; i < from.size(); ++i) copy_elements(context, *from[i], writable(*to[i]));
  return copy;
}

View writable(const ConstView& view) {
  if (!view.present()) return {};
  return {const_cast<void*>(view.data()), view.dtype(), view.shape(), view.strides()};
}

ScaledMatrix writable(const ConstScaledMatrix& matrix) {
  return {
      writable(matrix.codes),   matrix.format,     matrix.columns,       writable(matrix.scales),
      writable(matrix.offsets), matrix.block_rows, matrix.block_columns, matrix.zero_point};
}

ConstScaledMatrix matrix_of(const Constant& constant) {
  return constant.matrix.value_or(ConstScaledMatrix{constant.array});
}

Constant decoded(const Context& context, const Constant& constant) {
  if (!constant.matrix) return constant;
  const MatrixShape shape(Check("graph"), "a matrix", *constant.matrix);
  Constant floats = new_array(DType::float32, {shape.rows, shape.columns});
  dequantize(context, *constant.matrix, writable(floats.array));
  return floats;
}

bool takes_codes(const Constant& weights) {
  if (!weights.matrix) return false;
  const MatrixShape shape(Check("graph"), "the weights", *weights.matrix);
  const FormatTraits& format = traits_of(weights.matrix->format);
  return format.is_integer() && format.bits == 8 && shape.column_blocks <= 1 &&
         !weights.matrix->offsets.present() && shape.columns <= INT32_MAX / (255 * 255);
}

}  // namespace opsmith::graph
