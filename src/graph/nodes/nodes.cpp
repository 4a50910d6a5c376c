#include "graph/nodes/nodes.h"

#include "opsmith/attention.h"
#include "opsmith/dense.h"
#include "opsmith/jagged_attention.h"

namespace opsmith::graph {
namespace {

/// For an operator that works along rows: x's own order, but with that axis innermost.
Dims order_of_rows(const Slot& x, int64_t axis) {
  Dims order;
  for (const int64_t other : x.order()) {
    if (other != axis) order.push_back(other);
  }
  order.push_back(axis);
  return order;
}

Slot plan_gathering(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const Slot &x = call.inputs[0], indices = call.inputs[1].without_repeats();
  const Slot out = builder.allocate(x.layout.dtype(), call.shape, x.order(), x.codes);
  builder.call(plan_gather(builder.context(), x.layout, static_cast<int>(call.node.axis),
                           indices.layout, out.scaled()),
               {x, indices}, out);
  return out;
}

Slot plan_softmax_node(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const Slot x = as_floats(builder, call.inputs[0]);
  const Slot out = builder.allocate_over({{x}}, {{0}}, DType::float32, call.shape,
                                         order_of_rows(x, call.node.axis));
  builder.call(
      plan_softmax(builder.context(), x.scaled(), out.scaled(), static_cast<int>(call.node.axis)),
      {x}, out);
  return out;
}

Slot plan_norm(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const Node& node = call.node;
  const Slot operands[] = {as_floats(builder, call.inputs[0]), as_floats(builder, call.input(3)),
                           as_floats(builder, call.input(1)), as_floats(builder, call.input(2))};
  const auto& [x, residual, weight, bias] = operands;
  const Slot out = builder.allocate_over(operands, {{0, 1}}, DType::float32, call.shape,
                                         order_of_rows(x, x.rank() - 1));
  builder.call(plan_normalize(builder.context(), node.norm, x.layout, out.scaled(),
                              {.weight = weight.layout,
                               .bias = bias.layout,
                               .residual = residual.layout,
                               .epsilon = node.epsilon,
                               .groups = node.groups}),
               operands, out);
  return out;
}

Slot plan_attention_node(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const Slot operands[] = {as_floats(builder, call.inputs[0]), as_floats(builder, call.inputs[1]),
                           as_floats(builder, call.inputs[2]), as_floats(builder, call.input(3))};
  const auto& [query, key, value, mask] = operands;
  // A token's heads lie side by side, which is how the next layer reads them.
  const Slot out = builder.allocate(DType::float32, call.shape, {0, 2, 1, 3});
  builder.call(
      plan_attention(builder.context(), query.layout, key.layout, value.layout, out.scaled(),
                     {mask.layout, call.node.causal, call.node.scale, call.node.keeps_nans}),
      operands, out);
  return out;
}

Slot plan_jagged_node(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const Node& node = call.node;
  const Slot operands[] = {as_floats(builder, call.inputs[0]), as_floats(builder, call.inputs[1]),
                           as_floats(builder, call.inputs[2]), call.inputs[3], call.input(4)};
  const auto& [query, key, value, offsets, targets] = operands;
  const JaggedSequences sequences{query.layout, key.layout, value.layout, offsets.layout};
  const Slot out = builder.allocate(DType::float32, call.shape, {0, 1, 2});
  builder.call(
      node.op == Op::jagged_attention
          ? plan_jagged_attention(builder.context(), sequences, out.scaled(),
                                  {node.causal, node.scale})
          : plan_hstu_attention(builder.context(), sequences, out.scaled(),
                                {call.sizes[0], node.scale.value_or(1), node.causal, targets.layout,
                                 call.sizes[1], call.sizes[2], call.sizes[3]}),
      operands, out);
  return out;
}

Slot plan_interaction(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const Slot dense = as_floats(builder, call.inputs[0]);
  const Slot sparse = as_floats(builder, call.inputs[1]);
  const Slot out = builder.allocate(DType::float32, call.shape, {0, 1});
  builder.call(plan_dot_interaction(builder.context(), {dense.layout, sparse.layout}, out.scaled()),
               {dense, sparse}, out);
  return out;
}

Slot plan_rotary_node(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const Slot operands[] = {as_floats(builder, call.inputs[0]), as_floats(builder, call.inputs[1]),
                           as_floats(builder, call.inputs[2])};
  const auto& [x, cos, sin] = operands;
  const Slot out = builder.allocate(DType::float32, call.shape, order_of_rows(x, x.rank() - 1));
  builder.call(plan_rotary_embedding(builder.context(), x.layout, cos.layout, sin.layout,
                                     out.scaled(), {.interleaved = call.node.interleaved}),
               operands, out);
  return out;
}

Slot plan_operator(const NodeCall& call) {
  const Node& node = call.node;
  switch (node.op) {
    case Op::input:
    case Op::constant:
      break;
    case Op::size:
    case Op::arange:
      return plan_counting(call);
    case Op::reshape:
      return call.builder.reshaped(call.inputs[0], call.shape);
    case Op::permute:
      return call.inputs[0].permuted(Dims(node.axes));
    case Op::slice:
      return call.inputs[0].sliced(static_cast<int>(node.axis), call.sizes[0], call.sizes[1],
                                   node.step);
    case Op::expand:
      return call.inputs[0].expanded(call.shape);
    case Op::concat:
      return plan_concat(call);
    case Op::pad:
      return plan_pad(call);
    case Op::gather:
      return plan_gathering(call);
    case Op::scatter:
      return plan_scatter(call);
    case Op::check:
      return plan_check(call);
    case Op::map:
      return plan_map(call.builder, call.inputs, node.steps, call.shape, call.codes, true);
    case Op::reduce:
      return plan_fold(call);
    case Op::scan:
      return plan_scan(call);
    case Op::sort:
      return plan_sort(call);
    case Op::matmul:
      return plan_matmul(call);
    case Op::pool_rows:
      return plan_pool_rows(call);
    case Op::embedding:
      return plan_embedding(call);
    case Op::interaction:
      return plan_interaction(call);
    case Op::jagged_attention:
    case Op::hstu_attention:
      return plan_jagged_node(call);
    case Op::lookup:
      return plan_lookup(call);
    case Op::linear:
      return node.summed ? plan_summed_linear(call) : plan_linear(call);
    case Op::convolution:
      return plan_convolution(call);
    case Op::max_pool:
    case Op::average_pool:
    case Op::resize:
      return plan_images(call);
    case Op::softmax:
      return plan_softmax_node(call);
    case Op::normalize:
      return plan_norm(call);
    case Op::attention:
      return plan_attention_node(call);
    case Op::rotary:
      return plan_rotary_node(call);
    case Op::experts:
      return plan_experts(call);
    case Op::cached_attention:
      return plan_cached_attention(call);
    case Op::all_reduce:
      return plan_all_reduce(call);
  }
  return {};
}

}  // namespace

Slot plan_node(const NodeCall& call) {
  return converted(call.builder, plan_operator(call), call.dtype, call.codes);
}

}  // namespace opsmith::graph
