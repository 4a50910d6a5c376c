// Reductions go in rounds, each of which folds fixed chunks into float32. So the order of a sum
// depends on neither the threads nor the timing, and its error grows with the number of rounds.

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/loop_nest.h"
#include "kernels/elementwise/kernels.h"
#include "ops/common/contiguous.h"
#include "ops/elementwise/operands.h"
#include "runtime/tasks.h"

namespace opsmith {
namespace ops::elementwise {
namespace {

// Sums of this many codes are exact, so they are the same on every level.
constexpr int64_t row_chunk = 4096;
constexpr int64_t column_chunk = 256;
constexpr int64_t columns_together = 1024;

/// Contiguous [outer, reduced, inner].
struct Slab {
  const std::byte* data;
  RealFormat format;
  int64_t outer, reduced, inner;
};

struct Result {
  Reduction reduction;
  ScaledView out;
  Buffer partial{};
};

/// Leaves [outer, chunks, inner] in each result, and returns the number of chunks.
int64_t fold_chunks(const Context& context, const Slab& x, bool along_rows,
                    std::span<Result> results) {
  const ElementwiseKernels& kernels = elementwise_kernels(context.isa());
  const int64_t length = along_rows ? row_chunk : column_chunk;
  const int64_t chunks = divide_up(x.reduced, length);
  const int64_t size = size_of(x.format.dtype);
  // Short rows are handed over several at a time.
  const int64_t rows = along_rows ? std::max<int64_t>(row_chunk / x.reduced, 1) : 1;
  const int64_t across = divide_up(x.inner, columns_together);
  for (Result& result : results) result.partial = Buffer(4 * x.outer * chunks * x.inner);
  const int64_t cost =
      4 * rows * (std::min(length, x.reduced) * std::min(x.inner, columns_together) + 16);
  for_each_share(
      context, divide_up(x.outer, rows) * chunks * across, cost, [&](int64_t begin, int64_t end) {
        for (int64_t number = begin; number < end; ++number) {
          const int64_t outer = number / across / chunks * rows;
          const int64_t chunk = number / across % chunks;
          const int64_t column = number % across * columns_together;
          const int64_t count = std::min(length, x.reduced - chunk * length);
          const Strip strip{const_cast<std::byte*>(x.data) +
                                ((outer * x.reduced + chunk * length) * x.inner + column) * size,
                            (along_rows ? x.reduced : x.inner) * size, x.format};
          for (const Result& result : results) {
            float* out = result.partial.data<float>() + (outer * chunks + chunk) * x.inner + column;
            if (along_rows) {
              kernels.reduce_rows(result.reduction, strip, std::min(rows, x.outer - outer), count,
                                  out, chunks);
            } else {
              kernels.reduce_columns(result.reduction, strip, count,
                                     std::min(columns_together, x.inner - column), out);
            }
          }
        }
      });
  return chunks;
}

/// An order of the axes with the reduced ones side by side: that of memory, if it has them so.
Dims reducing_order(const ConstView& x, const Dims& shape) {
  Dims order = memory_order(x);
  const auto reduced = [&](int64_t axis) {
    return shape[static_cast<int>(axis)] != x.size(static_cast<int>(axis));
  };
  const auto* last = std::find_if(std::reverse_iterator(order.end()),
                                  std::reverse_iterator(order.begin()), reduced)
                         .base();
  Dims gathered;
  for (const bool wanted : {false, true}) {
    for (const auto* axis = order.begin(); axis != last; ++axis) {
      if (reduced(*axis) == wanted) gathered.push_back(*axis);
    }
  }
  for (; last != order.end(); ++last) gathered.push_back(*last);
  return gathered;
}

/// The view with one element of each axis that only repeats it, as those of an expanded array do.
ConstView without_repeats(const ConstView& view) {
  Dims shape = view.shape();
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.stride(axis) == 0 && shape[axis] > 1) shape[axis] = 1;
  }
  return {view.data(), view.dtype(), shape, view.strides()};
}

void reduce(const Check& check, const Context& context, const ConstScaledView& given,
            std::span<Result> results, bool mean) {
  RealFormat format = checked_format(check, "x", given);
  const Dims out_shape = results[0].out.shape();
  check.rank("out", results[0].out, given.rank());
  for (const Result& result : results) {
    checked_format(check, "out", result.out);
    check_alike(check, "x", given, result.out);
    check.shape("out", result.out, out_shape);
    check.writable("out", result.out);
  }
  // Repeats are folded once. A sum is then multiplied by their number, or its result is repeated.
  const ConstView x = without_repeats(given);
  Dims shape = out_shape;
  float repeats = 1;
  for (int axis = 0; axis < x.rank(); ++axis) {
    check.that(shape[axis] == given.size(axis) || shape[axis] == 1,
               "x of shape {} does not reduce to {}", given.shape(), out_shape);
    if (x.size(axis) == given.size(axis)) continue;
    if (shape[axis] == 1) repeats *= static_cast<float>(given.size(axis));
    shape[axis] = 1;
  }
  const Dims order = reducing_order(x, shape);
  Slab slab{nullptr, format, 1, 1, 1};
  for (const int64_t position : order) {
    const int64_t size = x.size(static_cast<int>(position)),
                  kept = shape[static_cast<int>(position)];
    (kept != size ? slab.reduced : slab.reduced == 1 ? slab.outer : slab.inner) *= size;
  }
  if (shape.product() == 0) return;
  check.that(slab.reduced > 0 || results[0].reduction == Reduction::sum,
             "x of shape {} has no elements to compare", given.shape());
  // Codes are folded as whole numbers, and scaled once.
  float factor = std::exchange(slab.format.scale, 1);
  if (results[0].reduction == Reduction::sum)
    factor = mean ? factor / static_cast<float>(slab.reduced) : factor * repeats;
  const Contiguous input(context, permuted(x, order));
  slab.data = input.as<std::byte>();
  const int64_t first_chunks =
      slab.reduced == 0 ? 0 : fold_chunks(context, slab, slab.inner == 1, results);

  for (Result& result : results) {
    for (int64_t chunks = first_chunks; chunks > 1;) {
      const Buffer earlier = std::move(result.partial);
      chunks = fold_chunks(context, {earlier.data(), {}, slab.outer, chunks, slab.inner}, false,
                           {&result, 1});
    }
    if (first_chunks == 0) {
      result.partial = Buffer(4 * shape.product());
      std::fill_n(result.partial.data<float>(), shape.product(), 0.0F);
    }
    const View out = permuted(result.out, order);
    float* values = result.partial.data<float>();
    if (factor != 1)
      std::transform(values, values + shape.product(), values,
                     [=](float value) { return value * factor; });
    const Dims folded = permuted(ConstView(values, shape), order).shape();
    convert(context, ConstView(values, folded), {out, result.out.quantization});
  }
}

}  // namespace
}  // namespace ops::elementwise

void reduce(const Context& context, Reduction reduction, ConstScaledView x, ScaledView out) {
  const bool mean = reduction == Reduction::mean;
  ops::elementwise::Result result{mean ? Reduction::sum : reduction, out};
  ops::elementwise::reduce(Check("reduce"), context, x, {&result, 1}, mean);
}

void reduce_range(const Context& context, ConstScaledView x, ScaledView min, ScaledView max) {
  ops::elementwise::Result results[] = {{Reduction::min, min}, {Reduction::max, max}};
  ops::elementwise::reduce(Check("reduce_range"), context, x, results, false);
}

}  // namespace opsmith
