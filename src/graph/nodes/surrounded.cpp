// The nodes that reach outside the program: to a language model's cache, or to the other ranks.

#include <cmath>

#include "graph/compiled.h"
#include "graph/nodes/nodes.h"
#include "graph/surroundings.h"
#include "graph/types.h"

namespace opsmith::graph {
namespace {

Ranks& ranks_around(const RunBuilder& builder) {
  Ranks* ranks = builder.surroundings().ranks;
  if (ranks == nullptr) Check("program").fail("it sums over ranks, and there are none");
  return *ranks;
}

Slot with_contiguous_rows(RunBuilder& builder, const Slot& given) {
  const Slot x = as_floats(builder, given);
  return !x.present() || x.layout.contiguous(x.rank() - 1) ? x : builder.contiguous(x);
}

ConstView placed_at(const void* address, const ConstView& layout) {
  return layout.present() ? ConstView(address, layout.dtype(), layout.shape(), layout.strides())
                          : layout;
}

}  // namespace

Slot plan_cached_attention(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const Surroundings& around = builder.surroundings();
  const Slot operands[] = {with_contiguous_rows(builder, call.inputs[0]),
                           with_contiguous_rows(builder, call.inputs[1]),
                           with_contiguous_rows(builder, call.inputs[2])};
  const auto& [query, key, value] = operands;
  const Slot out = builder.allocate(DType::float32, call.shape, {0, 1, 2});
  const float scale = call.node.scale.value_or(1 / std::sqrt(static_cast<float>(key.shape()[2])));
  builder.call(
      ops::attention::plan_cached_attention(
          builder.context(), around.batch, around.cache_layers.at(call.value), query.layout,
          key.layout, value.layout, out.layout, {scale, call.sizes[0], call.node.soft_cap}),
      operands, out);
  return out;
}

Slot plan_all_reduce(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const Slot x = as_floats(builder, call.inputs[0]);
  const Slot out =
      builder.allocate_over({{x}}, {{0}}, DType::float32, call.shape, natural_order(x.rank()));
  if (out.storage != x.storage) builder.copy(x, out);
  builder.call(
      [&ranks = ranks_around(builder), shape = call.shape](const Context& context,
                                                           const PlannedCall& run) {
        ranks.all_reduce(context, {run.outputs[0], DType::float32, shape});
      },
      {}, out);
  return out;
}

Slot plan_summed_linear(const NodeCall& call) {
  RunBuilder& builder = call.builder;
  const Compiled& compiled = builder.compiled();
  const auto as_matrix = [&](const Slot& x) {
    if (!x.present()) return x;
    const Dims leading(std::span(x.shape().begin(), x.shape().end() - 1));
    return with_contiguous_rows(builder,
                                builder.reshaped(x, {leading.product(), x.shape()[x.rank() - 1]}));
  };
  const Slot operands[] = {as_matrix(call.inputs[0]), as_matrix(call.input(3)), call.input(2)};
  const Dims shape{operands[0].shape()[0], call.shape[call.shape.rank() - 1]};
  const Slot out = builder.allocate(DType::float32, shape, {0, 1});
  const ConstView packed = compiled.packed.at(call.node.inputs[1]);
  builder.call(
      [&ranks = ranks_around(builder), packed, shape, x = operands[0].layout,
       residual = operands[1].layout, bias = operands[2].layout,
       wanted = input_options(builder.context(), call.node, packed)](const Context& context,
                                                                     const PlannedCall& run) {
        LinearOptions options = wanted;
        options.residual = placed_at(run.inputs[1], residual);
        options.bias = placed_at(run.inputs[2], bias);
        ranks.linear_all_reduce(context, placed_at(run.inputs[0], x), packed,
                                {run.outputs[0], DType::float32, shape}, options);
      },
      operands, out);
  return builder.reshaped(out, call.shape);
}

}  // namespace opsmith::graph
