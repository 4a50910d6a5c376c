#include "graph/constants.h"

#include <algorithm>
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
                                 &constant.matrix->offsets, &constant.matrix->factors};
  std::erase_if(arrays, [](const ConstView* array) { return !array->present(); });
  return arrays;
}

int64_t bytes_of(Constant constant) {
  int64_t bytes = 0;
  for (const ConstView* array : arrays_of(constant)) bytes += array->bytes();
  return bytes;
}

Constant allocated_like(Constant constant) {
  const auto memory = allocate_constant(bytes_of(constant) + 4 * cache_line);
  std::byte* next = memory.get();
  for (ConstView* array : arrays_of(constant)) {
    *array = {next, array->dtype(), array->shape()};
    next += round_up(array->bytes(), cache_line);
  }
  constant.owner = memory;
  constant.load = nullptr;
  return constant;
}

Constant deferred(Constant like, std::function<Constant(const Context&)> load) {
  for (ConstView* array : arrays_of(like)) *array = {nullptr, array->dtype(), array->shape()};
  like.owner = nullptr;
  like.load = std::move(load);
  return like;
}

Constant loaded(const Context& context, Constant constant) {
  if (!constant.load) return constant;
  Constant whole = constant.load(context);
  const auto promised = arrays_of(constant), given = arrays_of(whole);
  Check("graph").that(!whole.load && whole.matrix.has_value() == constant.matrix.has_value() &&
                          std::ranges::equal(promised, given,
                                             [](const ConstView* a, const ConstView* b) {
                                               return a->dtype() == b->dtype() &&
                                                      a->shape() == b->shape() &&
                                                      (b->elements() == 0 || b->data() != nullptr);
                                             }),
                      "a constant was loaded with other arrays than it was described with");
  return whole;
}

Constant new_array(DType dtype, const Dims& shape) {
  return allocated_like({.array = {nullptr, dtype, shape}});
}

Constant copy_of(const Context& context, Constant constant) {
  constant = loaded(context, std::move(constant));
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
  return {writable(matrix.codes),   matrix.format,
          matrix.columns,           writable(matrix.scales),
          writable(matrix.offsets), matrix.block_rows,
          matrix.block_columns,     matrix.zero_point,
          matrix.adds_offsets,      writable(matrix.factors),
          matrix.factor_columns};
}

ConstScaledMatrix matrix_of(const Constant& constant) {
  return constant.matrix.value_or(ConstScaledMatrix{constant.array});
}

Constant decoded(const Context& context, const Constant& constant) {
  if (!constant.matrix) return loaded(context, constant);
  const MatrixShape shape(Check("graph"), "a matrix", *constant.matrix);
  Constant floats = new_array(DType::float32, {shape.rows, shape.columns});
  dequantize(context, matrix_of(loaded(context, constant)), writable(floats.array));
  return floats;
}

bool takes_codes(const Constant& weights) {
  if (!weights.matrix) return false;
  const MatrixShape shape(Check("graph"), "the weights", *weights.matrix);
  const FormatTraits& format = traits_of(weights.matrix->format);
  return format.is_integer() && format.bits == 8 && shape.column_blocks <= 1 &&
         !weights.matrix->offsets.present() && !has_foreign_scales(*weights.matrix) &&
         shape.columns <= INT32_MAX / (255 * 255);
}

}  // namespace opsmith::graph
