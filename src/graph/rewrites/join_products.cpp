// Linear layers of one input become one layer, and slices of its result. The input is then packed
// or quantized once, and the threads meet once.

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/loop_nest.h"
#include "graph/constants.h"
#include "graph/matrix_parts.h"
#include "graph/rewrites/rewrites.h"
#include "ops/common/contiguous.h"

namespace opsmith::graph {
namespace {

/// The layers of the old graph that are to be one.
struct JoinedGroup {
  std::vector<Value> members;
  Value joined = no_value;
};

}  // namespace

bool can_join(const Node& a, const Constant& a_weights, const Node& b, const Constant& b_weights) {
  const auto is_plain = [](const Node& node) {
    return input_at(node, 3) == no_value && !node.gated && !node.codes && !node.summed;
  };
  if (!is_plain(a) || !is_plain(b) || a.inputs[0] != b.inputs[0] ||
      a.quantize_input != b.quantize_input || a.scales_by_block != b.scales_by_block ||
      a_weights.matrix.has_value() != b_weights.matrix.has_value())
    return false;
  const auto traits = [](const ConstScaledMatrix& m) {
    return std::tuple(m.format, m.codes.dtype(), m.codes.size(1), m.zero_point, m.block_columns,
                      m.scales.present(), m.scales.dtype(), m.offsets.present(), m.adds_offsets,
                      m.factor_columns);
  };
  const auto stacks = [](const ConstScaledMatrix& m) {
    return !m.scales.present() || (m.block_rows == 1 && m.scales.rank() == 2);
  };
  const ConstScaledMatrix first = matrix_of(a_weights), second = matrix_of(b_weights);
  return traits(first) == traits(second) && stacks(first) && stacks(second);
}

void set_joined_constants(const Context& context, Rewriter& rewriter, Node& layer,
                          std::span<const LayerConstants> parts) {
  std::vector<Constant> weights, biases;
  static constexpr float zero = 0;
  for (const auto& [own, bias] : parts) {
    weights.push_back(*own);
    const ConstView zeros(&zero, DType::float32, {matrix_of(*own).codes.size(0)}, {0});
    biases.push_back(bias != nullptr ? *bias : Constant{zeros});
  }
  layer.inputs = {layer.inputs[0], rewriter.add(stacked(context, std::move(weights)))};
  if (std::ranges::any_of(parts, &LayerConstants::bias))
    layer.inputs.push_back(rewriter.add(stacked(context, std::move(biases))));
}

Graph join_products(const Context& context, const Graph& graph) {
  const std::vector<int32_t> readers = reader_counts(graph);
  const auto constants_of = [&](Value value) {
    const Node& layer = graph.node(value);
    const Value bias = input_at(layer, 2);
    return LayerConstants{graph.node(layer.inputs[1]).constant.get(),
                          bias == no_value ? nullptr : graph.node(bias).constant.get()};
  };
  std::map<Value, std::deque<JoinedGroup>> by_input;
  std::map<Value, JoinedGroup*> groups;
  for (Value value = 0; value < std::ssize(graph.nodes()); ++value) {
    const Node& layer = graph.node(value);
    // Weights that other layers share would be held twice.
    if (layer.op != Op::linear || readers[layer.inputs[1]] > 1) continue;
    const auto [weights, bias] = constants_of(value);
    if (weights == nullptr || (bias == nullptr && input_at(layer, 2) != no_value)) continue;
    auto& known = by_input[layer.inputs[0]];
    const auto group = std::ranges::find_if(known, [&, own = weights](const JoinedGroup& each) {
      const Node& first = graph.node(each.members[0]);
      return first.activation == layer.activation && first.clamp == layer.clamp &&
             can_join(first, *constants_of(each.members[0]).weights, layer, *own);
    });
    groups[value] = group == known.end() ? &known.emplace_back() : &*group;
    groups[value]->members.push_back(value);
  }

  return rewrite(graph, [&](Rewriter& r, Value value) {
    const auto entry = groups.extract(r.original());
    if (!entry || entry.mapped()->members.size() < 2) return no_value;
    JoinedGroup& group = *entry.mapped();
    if (group.joined == no_value) {
      std::vector<LayerConstants> parts;
      for (const Value member : group.members) parts.push_back(constants_of(member));
      Node layer = r.at(value);
      set_joined_constants(context, r, layer, parts);
      group.joined = r.add(std::move(layer));
    }
    Size first = 0;
    for (const Value member : group.members) {
      if (member < r.original()) first = first + graph.type(member).shape.back();
    }
    return r.in_place_of(value, {.op = Op::slice,
                                 .inputs = {group.joined},
                                 .sizes = {first, r.shape(value).back()},
                                 .axis = std::ssize(r.shape(value)) - 1});
  });
}

}  // namespace opsmith::graph
