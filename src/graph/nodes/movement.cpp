// The nodes that only make or move elements.

#include <algorithm>

#include "graph/compiled.h"
#include "graph/nodes/nodes.h"
#include "kernels/formats/kernels.h"
#include "ops/common/planned_copies.h"
#include "ops/elementwise/maps.h"
#include "ops/formats/scaled_matrix.h"
#include "ops/gemm/gather.h"

namespace opsmith::graph {

Slot plan_counting(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const Slot out = builder.allocate(DType::int64, call.shape, natural_order(call.shape.rank()));
  Planner planner(builder.context(), "arange");
  planner.add_ranges(
      call.shape.product(), 8, 0,
      [to = planner.output(out.layout).place, first = call.node.op == Op::size ? call.sizes[0] : 0](
          const Task& task, int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) task.frame.at<int64_t>(to)[i] = first + i;
      });
  builder.call(planner.plan(), {}, out);
  return out;
}

Slot plan_concat(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const auto axis = static_cast<int>(call.node.axis);
  const Slot& largest = *std::ranges::max_element(
      call.inputs, {}, [](const Slot& x) { return x.without_repeats().layout.elements(); });
  const Slot out = builder.allocate(call.dtype, call.shape, largest.order(), call.codes);
  int64_t first = 0;
  for (const Slot& part : call.inputs) {
    builder.copy(converted(builder, part, call.dtype, call.codes),
                 out.sliced(axis, first, part.shape()[axis]));
    first += part.shape()[axis];
  }
  return out;
}

Slot plan_pad(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const Slot x = as_floats(builder, call.inputs[0]), filler = as_floats(builder, call.inputs[1]);
  const Slot out = builder.allocate(call.dtype, call.shape, x.order());
  Slot inside = out;
  for (const int64_t position : x.order()) {
    const auto axis = static_cast<int>(position);
    const int64_t before = call.sizes[axis], count = x.shape()[axis];
    builder.copy(filler, inside.sliced(axis, 0, before));
    builder.copy(filler, inside.sliced(axis, before + count, call.sizes[x.rank() + axis]));
    inside = inside.sliced(axis, before, count);
  }
  builder.copy(x, inside);
  return out;
}

Slot plan_lookup(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const int64_t count = call.inputs[1].layout.elements(), width = call.shape[call.shape.rank() - 1];
  const Slot ids = builder.contiguous(builder.reshaped(call.inputs[1], {count, 1}));
  const Slot out = builder.allocate(DType::float32, {count, width}, {0, 1});
  const auto& matrix = builder.compiled().graph.node(call.node.inputs[0]).constant->matrix;
  if (!matrix) {
    builder.call(plan_gather(builder.context(), call.inputs[0].layout, 0, ids.layout, out.scaled()),
                 {call.inputs[0], ids}, out);
    return builder.reshaped(out, call.shape);
  }
  Planner planner(builder.context(), "lookup");
  const MatrixShape shape(planner.check(), "the weights", *matrix);
  const Array rows = planner.input(ids.layout);
  ops::elementwise::add_index_check(planner, rows, shape.rows);
  if (const auto& packed = builder.compiled().packed; packed.contains(call.node.inputs[0])) {
    ops::gemm::add_gathered_rows(planner,
                                 {planner.check(), planner.isa(), packed.at(call.node.inputs[0])},
                                 rows, planner.output(out.layout));
    builder.call(planner.plan(), {ids}, out);
    return builder.reshaped(out, call.shape);
  }
  planner.add_ranges(width > 0 ? count : 0, 32 * width, 0,
                     [=, &weights = *matrix, to = planner.output(out.layout).place,
                      convert = format_kernels(planner.isa()).convert](const Task& task,
                                                                       int64_t begin, int64_t end) {
                       const IndexArray chosen = indices_of(task.frame, rows);
                       for (int64_t i = begin; i < end; ++i) {
                         float* row = task.frame.at<float>(to) + i * width;
                         if (traits_of(weights.format).is_float())
                           convert(rows_of(weights.codes).at(chosen[i]), weights.codes.dtype(),
                                   width, row, DType::float32);
                         else
                           ScaledRows(shape, weights).decode(chosen[i], 0, width, row);
                       }
                     });
  builder.call(planner.plan(), {ids}, out);
  return builder.reshaped(out, call.shape);
}

}  // namespace opsmith::graph
