#include "graph/matrix_parts.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/loop_nest.h"
#include "graph/constants.h"
#include "ops/formats/scaled_matrix.h"

namespace opsmith::graph {
namespace {

Constant made_from(const Context& context, bool later, const Constant& like,
                   std::function<Constant(const Context&)> make) {
  return later ? deferred(like, std::move(make)) : make(context);
}

struct MatrixPart {
  IndexRange rows;
  int64_t groups;
  IndexRange columns;
};

/// The part has scales for each row. Where it starts inside a block, its blocks are smaller.
ConstScaledMatrix describe_part(ConstScaledMatrix matrix, const MatrixShape& shape,
                                const MatrixPart& part) {
  const FormatTraits& format = traits_of(matrix.format);
  const int64_t rows = part.rows.count * part.groups, columns = part.columns.count;
  matrix.columns = columns;
  matrix.codes = {nullptr,
                  matrix.codes.dtype(),
                  {rows, format.bytes_for(columns) / size_of(matrix.codes.dtype())}};
  if (!matrix.scales.present()) return matrix;
  matrix.block_rows = 1;
  const bool has_blocks = shape.column_blocks > 1 || matrix.factors.present();
  matrix.block_columns = has_blocks ? std::gcd(matrix.block_columns, part.columns.first) : 0;
  matrix.scales = {nullptr,
                   matrix.scales.dtype(),
                   {rows, has_blocks ? divide_up(columns, matrix.block_columns) : 1}};
  if (matrix.offsets.present()) matrix.offsets = matrix.scales;
  if (!matrix.factors.present()) return matrix;
  matrix.factor_columns = std::gcd(matrix.factor_columns, part.columns.first);
  matrix.factors = {
      nullptr,
      DType::float16,
      {rows, divide_up(columns, matrix.factor_columns) * (matrix.offsets.present() ? 2 : 1)}};
  return matrix;
}

void copy_part(const ConstScaledMatrix& from, const MatrixShape& shape, const MatrixPart& part,
               const ScaledMatrix& to) {
  const FormatTraits& format = traits_of(from.format);
  const int64_t first = part.columns.first;
  for (int64_t row = 0; row < to.codes.size(0); ++row) {
    const int64_t source = row / part.rows.count * (shape.rows / part.groups) + part.rows.first +
                           row % part.rows.count;
    std::memcpy(rows_of(to.codes).at(row), rows_of(from.codes).at(source) + format.bytes_for(first),
                format.bytes_for(part.columns.count));
    // Each entry of the part is that of the old block in which its own block starts.
    const auto copy_entries = [&](const ConstView& old, int64_t first_entry, int64_t old_block,
                                  const View& own, int64_t block, int64_t each) {
      if (!own.present()) return;
      const int64_t bytes = each * size_of(own.dtype());
      for (int64_t i = 0; i < own.size(1) / each; ++i) {
        std::memcpy(rows_of(own).at(row) + i * bytes,
                    old.as<std::byte>() + (first_entry + (first + i * block) / old_block) * bytes,
                    bytes);
      }
    };
    const int64_t blocks = source / shape.block_rows * shape.column_blocks;
    copy_entries(from.scales, blocks, shape.block_columns, to.scales, to.block_columns, 1);
    copy_entries(from.offsets, blocks, shape.block_columns, to.offsets, to.block_columns, 1);
    if (!from.factors.present()) continue;
    copy_entries(from.factors, source * divide_up(shape.columns, from.factor_columns),
                 from.factor_columns, to.factors, to.factor_columns,
                 from.offsets.present() ? 2 : 1);
  }
}

Constant part_of_weights(const Context& context, const Constant& weights, const MatrixShape& shape,
                         const MatrixPart& part) {
  const Constant like{.matrix = describe_part(matrix_of(weights), shape, part)};
  return made_from(context, weights.load != nullptr, like, [=](const Context& threads) {
    const Constant whole = loaded(threads, weights);
    Constant result = allocated_like(like);
    copy_part(ContiguousMatrix(threads, matrix_of(whole)), shape, part,
              writable(matrix_of(result)));
    return result;
  });
}

}  // namespace

Constant stacked(const Context& context, std::vector<Constant> parts) {
  Constant like{parts[0].array, parts[0].matrix};
  int64_t rows = 0;
  for (Constant& part : parts) rows += arrays_of(part)[0]->size(0);
  for (ConstView* array : arrays_of(like)) {
    Dims shape = array->shape();
    shape[0] = rows;
    *array = {nullptr, array->dtype(), shape};
  }
  const bool later =
      std::ranges::any_of(parts, [](const Constant& part) { return part.load != nullptr; });
  return made_from(context, later, like, [like, parts = std::move(parts)](const Context& threads) {
    Constant whole = allocated_like(like);
    int64_t first = 0;
    for (const Constant& each : parts) {
      Constant part = loaded(threads, each);
      const auto from = arrays_of(part), to = arrays_of(whole);
      const int64_t end = first + from[0]->size(0);
      for (size_t i = 0; i < from.size(); ++i)
        copy_elements(threads, *from[i], sliced(writable(*to[i]), 0, first, end));
      first = end;
    }
    return whole;
  });
}

Constant rows_of_weights(const Context& context, const Constant& weights, IndexRange rows,
                         int64_t groups) {
  const MatrixShape shape(Check("graph"), "the weights", matrix_of(weights));
  return part_of_weights(context, weights, shape, {rows, groups, {0, shape.columns}});
}

Constant columns_of_weights(const Context& context, const Constant& weights, IndexRange columns) {
  const MatrixShape shape(Check("graph"), "the weights", matrix_of(weights));
  return part_of_weights(context, weights, shape, {{0, shape.rows}, 1, columns});
}

}  // namespace opsmith::graph
