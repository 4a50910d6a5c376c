// Products, and the operators on images.

#include <algorithm>

#include "graph/compiled.h"
#include "graph/nodes/nodes.h"
#include "opsmith/gemm.h"

namespace opsmith::graph {
namespace {

/// The product of all but the last `kept` sizes, followed by those.
Dims flattened(const Dims& shape, int kept) {
  Dims flat{Dims(std::span(shape.begin(), shape.end() - kept)).product()};
  for (const int64_t size : std::span(shape.end() - kept, shape.end())) flat.push_back(size);
  return flat;
}

Dims channels_last_order(int rank) { return order_ending_with(rank, {{1}}); }

/// A layer's x and residual, as codes if it was prepared for them, and otherwise as floats.
std::array<Slot, 2> layer_operands(const NodeCall& call, const CodedArrays& coded) {
  return {coded.x ? call.inputs[0] : as_floats(call.builder, call.inputs[0]),
          coded.residual ? call.inputs[3] : as_floats(call.builder, call.input(3))};
}

Slot laid_out_as_chosen(RunBuilder& builder, const Slot& images) {
  return builder.compiled().rewrites.channels_last ? images : builder.contiguous(images);
}

}  // namespace

Slot plan_linear(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const auto& [layer, coded] = builder.compiled().layers.at(call.value);
  auto operands = layer_operands(call, coded);
  for (Slot& operand : operands) {
    if (operand.present()) operand = builder.reshaped(operand, flattened(operand.shape(), 1));
  }
  const Slot out = builder.allocate_over(operands, {{1}}, DType::float32, flattened(call.shape, 1),
                                         {0, 1}, coded.out);
  builder.call(std::get<PreparedLinear>(layer).plan(builder.context(), operands[0].layout,
                                                    out.layout, operands[1].layout),
               operands, out);
  return builder.reshaped(out, call.shape);
}

Slot plan_convolution(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const auto& [layer, coded] = builder.compiled().layers.at(call.value);
  const Dims order = channels_last_order(call.shape.rank());
  const auto operands = layer_operands(call, coded);
  const Slot out =
      builder.allocate_over(operands, {{1}}, DType::float32, call.shape, order, coded.out);
  builder.call(std::get<PreparedConvolution>(layer).plan(
                   builder.context(), operands[0].permuted(order).layout,
                   out.permuted(order).layout, operands[1].permuted(order).layout),
               operands, out);
  return laid_out_as_chosen(builder, out);
}

Slot plan_images(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const Node& node = call.node;
  const Dims order = channels_last_order(4);
  const Slot x = call.codes ? call.inputs[0] : as_floats(builder, call.inputs[0]);
  const Slot out =
      builder.allocate(DType::float32, call.shape, order, x.codes ? call.codes : std::nullopt);
  const ScaledView from = x.permuted(order).scaled(), to = out.permuted(order).scaled();
  const PoolOptions pooling{node.window, node.ceil_mode, node.count_padding};
  builder.call(node.op == Op::resize
                   ? plan_resize_bilinear(builder.context(), from, to, node.align_corners)
                   : (node.op == Op::max_pool ? plan_max_pool : plan_average_pool)(
                         builder.context(), from, to, pooling),
               {x}, out);
  return laid_out_as_chosen(builder, out);
}

Slot plan_matmul(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const int rank = call.shape.rank();
  const Slot out = builder.allocate(call.dtype, call.shape, natural_order(rank));
  if (out.layout.elements() == 0) return out;
  // An operand that every matrix of the batch shares stays one matrix.
  const auto batched = [&](const Slot& given) {
    const Slot x = as_floats(builder, given);
    Dims shape = call.shape;
    shape[rank - 2] = x.shape()[x.rank() - 2];
    shape[rank - 1] = x.shape()[x.rank() - 1];
    const Dims own = flattened(x.shape(), 2);
    return own[0] == 1 ? builder.reshaped(x, own)
                       : builder.reshaped(x.expanded(shape), flattened(shape, 2));
  };
  const Slot a = batched(call.inputs[0]), b = batched(call.inputs[1]);
  builder.call(plan_gemm(builder.context(), a.layout, b.layout, {},
                         builder.reshaped(out, flattened(call.shape, 2)).scaled()),
               {a, b}, out);
  return out;
}

}  // namespace opsmith::graph
