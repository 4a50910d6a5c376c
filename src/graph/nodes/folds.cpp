// Reductions, scans, sorting and scattering. The common reductions of float32 have vector kernels.
// The rest are plain loops over contiguous rows of a wide type.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <type_traits>

#include "base/loop_nest.h"
#include "graph/names.h"
#include "graph/nodes/nodes.h"
#include "graph/nodes/scalar_functions.h"
#include "ops/elementwise/maps.h"
#include "runtime/planner.h"

namespace opsmith::graph {
namespace {

void with_wide_type(DType wide, const auto& body) {
  wide == DType::float32   ? body(float{})
  : wide == DType::float64 ? body(double{})
                           : body(int64_t{});
}

/// Floats are summed in float64, and integers wrap.
template <class T>
using Total = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;

/// The order in which a NaN is greatest.
template <class T>
bool precedes(T a, T b) {
  return a < b || (std::isnan(b) && !std::isnan(a));
}

Slot widened(RunBuilder& builder, const Slot& x) {
  return converted(builder, x, x.codes ? DType::float32 : wide_type(x.layout.dtype()));
}

/// Calls `body(row, count, result, scratch)` for each row of the input along `axes`. A result has
/// the node's sizes along them, and is int64 or else of the row's type.
Slot along_rows(const NodeCall& call, std::span<const int64_t> axes, bool gives_positions,
                int64_t element_cost, auto body) {
  RunBuilder& builder = call.builder;
  const Dims order = order_ending_with(call.shape.rank(), axes);
  const Slot x = builder.contiguous(widened(builder, call.inputs[0]).permuted(order));
  const Slot out =
      builder.allocate(gives_positions ? DType::int64 : x.layout.dtype(), call.shape, order);
  if (out.layout.elements() == 0) return out;
  int64_t rows = 1;
  for (int axis = 0; axis < call.shape.rank(); ++axis)
    rows *= std::ranges::count(axes, axis) > 0 ? 1 : call.shape[axis];
  const int64_t count = x.layout.elements() / rows, result_bytes = out.layout.bytes() / rows;
  Planner planner(builder.context(), name_of(call.node.op));
  const Place from = planner.input(x.layout).place, to = planner.output(out.layout).place;
  with_wide_type(x.layout.dtype(), [&]<class T>(T) {
    planner.add_ranges(rows, element_cost * count + 64, gives_positions ? 8 * count : 0,
                       [=](const Task& task, int64_t begin, int64_t end) {
                         for (int64_t r = begin; r < end; ++r)
                           body(task.frame.at<const T>(from) + r * count, count,
                                task.frame.at(to + r * result_bytes),
                                reinterpret_cast<int64_t*>(task.scratch));
                       });
  });
  builder.call(planner.plan(), {x}, out);
  return out;
}

template <class T>
void fold_row(Fold fold, const T* row, int64_t count, std::byte* result) {
  if (fold == Fold::sum || fold == Fold::mean || fold == Fold::product) {
    Total<T> total = fold == Fold::product ? 1 : 0;
    for (int64_t i = 0; i < count; ++i)
      total = fold == Fold::product ? total * static_cast<Total<T>>(row[i])
                                    : total + static_cast<Total<T>>(row[i]);
    if constexpr (std::is_floating_point_v<T>) {
      if (fold == Fold::mean) total /= static_cast<double>(count);
    }
    *reinterpret_cast<T*>(result) = static_cast<T>(total);
    return;
  }
  const bool greatest = fold == Fold::max || fold == Fold::argmax;
  int64_t best = 0;
  for (int64_t i = 1; i < count && !std::isnan(row[best]); ++i) {
    if (!(greatest ? row[i] <= row[best] : row[i] >= row[best])) best = i;
  }
  if (fold >= Fold::argmin)
    *reinterpret_cast<int64_t*>(result) = best;
  else
    *reinterpret_cast<T*>(result) = row[best];
}

}  // namespace

Slot plan_fold(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const Fold fold = call.node.fold;
  if (call.dtype != DType::float32 || fold > Fold::max) {
    return along_rows(call, call.node.axes, fold >= Fold::argmin, 16,
                      [fold](const auto* row, int64_t count, std::byte* result, int64_t*) {
                        fold_row(fold, row, count, result);
                      });
  }
  const Slot x = call.codes ? call.inputs[0] : as_floats(builder, call.inputs[0]);
  const Slot out =
      builder.allocate(DType::float32, call.shape, x.order(), x.codes ? call.codes : std::nullopt);
  // `Fold` begins with the members of `Reduction`.
  builder.call(
      plan_reduce(builder.context(), static_cast<Reduction>(fold), x.scaled(), out.scaled()), {x},
      out);
  return out;
}

Slot plan_scan(const NodeCall& call) {
  return along_rows(call, {&call.node.axis, 1}, false, 16,
                    [multiplies = call.node.fold == Fold::product]<class T>(
                        const T* row, int64_t count, std::byte* result, int64_t*) {
                      Total<T> total = multiplies ? 1 : 0;
                      for (int64_t i = 0; i < count; ++i) {
                        const auto next = static_cast<Total<T>>(row[i]);
                        total = multiplies ? total * next : total + next;
                        reinterpret_cast<T*>(result)[i] = static_cast<T>(total);
                      }
                    });
}

Slot plan_sort(const NodeCall& call) {
  return along_rows(call, {&call.node.axis, 1}, true, 256,
                    [descending = call.node.descending, wanted = call.sizes[0]](
                        const auto* row, int64_t count, std::byte* result, int64_t* positions) {
                      // Ties go by position, because a stable sort would allocate.
                      const auto in_order = [&](int64_t a, int64_t b) {
                        if (precedes(row[a], row[b])) return !descending;
                        return precedes(row[b], row[a]) ? descending : a < b;
                      };
                      std::iota(positions, positions + count, 0);
                      std::nth_element(positions, positions + wanted, positions + count, in_order);
                      std::sort(positions, positions + wanted, in_order);
                      std::copy_n(positions, wanted, reinterpret_cast<int64_t*>(result));
                    });
}

Slot plan_check(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const Slot x = builder.contiguous(call.inputs[0].without_repeats());
  Planner planner(builder.context(), "program");
  planner.add_ranges(x.layout.elements(), 1, 0,
                     [from = planner.input(x.layout).place, message = printable(call.node.message)](
                         const Task& task, int64_t begin, int64_t end) {
                       const auto* flags = task.frame.at<uint8_t>(from);
                       Check("program").that(std::count(flags + begin, flags + end, 0) == 0, "{}",
                                             message);
                     });
  builder.call(planner.plan(), {x}, {});
  return call.inputs[0];
}

// One task does it all, because two values can go to one place.
Slot plan_scatter(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const auto axis = static_cast<int>(call.node.axis);
  const Slot values = builder.contiguous(widened(builder, call.inputs[2]));
  const Slot indices = builder.contiguous(converted(builder, call.inputs[1], DType::int64));
  const Slot out =
      builder.copied(widened(builder, call.inputs[0]), natural_order(call.shape.rank()));
  Dims strides = out.layout.strides();
  strides[axis] = 0;
  const ConstView views[] = {values.layout, {nullptr, out.layout.dtype(), values.shape(), strides}};
  Planner planner(builder.context(), "scatter");
  const Array ids = planner.input(indices.layout);
  const Place from = planner.input(values.layout).place, to = planner.output(out.layout).place;
  ops::elementwise::add_index_check(planner, ids, call.shape[axis]);
  with_wide_type(out.layout.dtype(), [&]<class T>(T) {
    planner.add_phase(1, std::min<int64_t>(ids.elements(), 1), 0,
                      [=, nest = LoopNest(views), step = out.layout.byte_stride(axis),
                       accumulates = call.node.accumulates](const Task& task) {
                        const LoopNest::Loop inner = nest.loops[0];
                        for (int64_t turn = 0, i = 0; turn < nest.turns(1); ++turn) {
                          const Place row = to + nest.offsets(1, turn)[1];
                          for (int64_t c = 0; c < inner.size; ++c, ++i) {
                            const int64_t index = task.frame.at<int64_t>(ids.place)[i];
                            T& place =
                                *task.frame.at<T>(row + (c * inner.strides[1] + index * step));
                            const T value = task.frame.at<T>(from)[i];
                            place = accumulates ? static_cast<T>(static_cast<Total<T>>(place) +
                                                                 static_cast<Total<T>>(value))
                                                : value;
                          }
                        }
                      });
  });
  builder.call(planner.plan(), {indices, values}, out);
  return out;
}

}  // namespace opsmith::graph
