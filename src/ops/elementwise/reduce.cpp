// Reductions go in rounds, each of which folds fixed chunks into float32. So the order of a sum
// depends on neither the threads nor the timing, and its error grows with the number of rounds.

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "base/arithmetic.h"
#include "base/loop_nest.h"
#include "kernels/elementwise/kernels.h"
#include "ops/common/planned_copies.h"
#include "ops/elementwise/maps.h"
#include "ops/elementwise/operands.h"

namespace opsmith {
namespace ops::elementwise {
namespace {

// Sums of this many codes are exact, so they are the same on every level.
constexpr int64_t row_chunk = 4096;
constexpr int64_t column_chunk = 256;
constexpr int64_t columns_together = 1024;

/// Contiguous [outer, reduced, inner].
struct Slab {
  Place data;
  RealFormat format;
  int64_t outer, reduced, inner;
};

struct Result {
  Reduction reduction;
  ScaledView out;
  Place partial{};
};

/// Adds a phase that leaves [outer, chunks, inner] in each result, and returns the number of
/// chunks.
int64_t add_fold(Planner& planner, const Slab& x, bool along_rows, std::span<Result> results) {
  const int64_t length = along_rows ? row_chunk : column_chunk;
  const int64_t chunks = divide_up(x.reduced, length);
  const int64_t size = size_of(x.format.dtype);
  // Short rows are handed over several at a time.
  const int64_t rows = along_rows ? std::max<int64_t>(row_chunk / x.reduced, 1) : 1;
  const int64_t across = divide_up(x.inner, columns_together);
  std::array<std::pair<Reduction, Place>, 2> folds{};
  for (size_t i = 0; i < results.size(); ++i) {
    results[i].partial = planner.reserve(4 * x.outer * chunks * x.inner);
    folds.at(i) = {results[i].reduction, results[i].partial};
  }
  const int64_t cost =
      4 * rows * (std::min(length, x.reduced) * std::min(x.inner, columns_together) + 16);
  const auto fold = [=, kernels = &elementwise_kernels(planner.isa())](const Task& task,
                                                                       int64_t begin, int64_t end) {
    for (int64_t number = begin; number < end; ++number) {
      const int64_t outer = number / across / chunks * rows;
      const int64_t chunk = number / across % chunks;
      const int64_t column = number % across * columns_together;
      const int64_t count = std::min(length, x.reduced - chunk * length);
      const Strip strip{
          task.frame.at(x.data + ((outer * x.reduced + chunk * length) * x.inner + column) * size),
          (along_rows ? x.reduced : x.inner) * size, x.format};
      for (const auto& [reduction, partial] : folds) {
        if (!partial) continue;
        float* out = task.frame.at<float>(partial) + (outer * chunks + chunk) * x.inner + column;
        if (along_rows) {
          kernels->reduce_rows(reduction, strip, std::min(rows, x.outer - outer), count, out,
                               chunks);
        } else {
          kernels->reduce_columns(reduction, strip, count,
                                  std::min(columns_together, x.inner - column), out);
        }
      }
    }
  };
  planner.add_ranges(divide_up(x.outer, rows) * chunks * across, cost, 0, fold);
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

void add_reductions(Planner& planner, const ConstScaledView& given, std::span<Result> results,
                    bool mean) {
  const Check check = planner.check();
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
  Slab slab{{}, format, 1, 1, 1};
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
  slab.data = contiguous_input(planner, planner.input(permuted(x, order))).place;
  const int64_t first_chunks =
      slab.reduced == 0 ? 0 : add_fold(planner, slab, slab.inner == 1, results);

  for (Result& result : results) {
    for (int64_t chunks = first_chunks; chunks > 1;)
      chunks = add_fold(planner, {result.partial, {}, slab.outer, chunks, slab.inner}, false,
                        {&result, 1});
    if (first_chunks == 0) result.partial = planner.reserve(4 * shape.product());
    if (first_chunks == 0 || factor != 1) {
      planner.add_ranges(
          shape.product(), 4, 0,
          [=, partial = result.partial](const Task& task, int64_t begin, int64_t end) {
            float* values = task.frame.at<float>(partial);
            for (int64_t i = begin; i < end; ++i)
              values[i] = (first_chunks == 0 ? 0 : values[i]) * factor;
          });
    }
    const Dims folded = permuted(ConstView(nullptr, DType::float32, shape), order).shape();
    add_conversion(planner, {result.partial, DType::float32, folded},
                   planner.output(permuted(result.out, order)),
                   checked_format(check, "out", result.out));
  }
}

void add_reduce(Planner& planner, Reduction reduction, const ConstScaledView& x,
                const ScaledView& out) {
  const bool mean = reduction == Reduction::mean;
  Result result{mean ? Reduction::sum : reduction, out};
  add_reductions(planner, x, {&result, 1}, mean);
}

}  // namespace
}  // namespace ops::elementwise

void reduce(const Context& context, Reduction reduction, ConstScaledView x, ScaledView out) {
  run_once(context, "reduce",
           [&](Planner& planner) { ops::elementwise::add_reduce(planner, reduction, x, out); });
}

Plan plan_reduce(const Context& context, Reduction reduction, ConstScaledView x, ScaledView out) {
  return plan_of(context, "reduce", [&](Planner& planner) {
    ops::elementwise::add_reduce(planner, reduction, x, out);
  });
}

void reduce_range(const Context& context, ConstScaledView x, ScaledView min, ScaledView max) {
  ops::elementwise::Result results[] = {{Reduction::min, min}, {Reduction::max, max}};
  run_once(context, "reduce_range",
           [&](Planner& planner) { ops::elementwise::add_reductions(planner, x, results, false); });
}

}  // namespace opsmith
