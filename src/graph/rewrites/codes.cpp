// Keeping values as 8-bit codes: choosing which, and rounding them where they are made.

#include <algorithm>
#include <utility>

#include "graph/constants.h"
#include "graph/rewrites/rewrites.h"

namespace opsmith::graph {
namespace {

Node rounding_of(Value x, Quantization codes, std::string name) {
  return {.op = Op::map,
          .inputs = {x},
          .name = std::move(name),
          .steps = {{Function::cast, {0}}},
          .codes = codes};
}

bool is_rounding(const Node& node) {
  return node.op == Op::map && node.codes && node.inputs.size() == 1 && node.steps.size() == 1 &&
         node.steps[0].function == Function::cast;
}

/// Whether the node's result is codes whenever its first input is.
bool hands_codes_on(Op op) { return is_view(op) || op == Op::max_pool; }

/// Whether a node can turn codes into codes at little cost.
bool computes_on_codes(const Node& node) {
  return node.op == Op::map || node.op == Op::concat || node.op == Op::average_pool ||
         node.op == Op::resize || (node.op == Op::reduce && node.fold == Fold::mean);
}

bool is_int8_layer(const Graph& graph, const Node& node) {
  if (!is_layer(node.op) || !node.quantize_input) return false;
  const auto& weights = graph.node(node.inputs[1]).constant;
  return weights != nullptr && takes_codes(*weights);
}

}  // namespace

Graph insert_rounding(const Graph& graph, const CalibratedRanges& ranges) {
  if (ranges.empty()) return graph;
  Graph rounded = emptied(graph);
  std::vector<Value> copies;
  const auto range_of_value = [&](Value value) -> const CalibratedRange* {
    const auto found = ranges.find(graph.node(value).name);
    const ValueType& type = graph.type(value);
    return found == ranges.end() || type.dtype != DType::float32 ? nullptr : &found->second;
  };
  for (Node node : graph.nodes()) {
    const auto value = static_cast<Value>(copies.size());
    Value source = is_layer(node.op) && node.quantize_input ? node.inputs[0] : no_value;
    for (Value& input : node.inputs) input = input == no_value ? no_value : copies[input];
    if (source != no_value && !rounded.type(node.inputs[0]).codes) {
      while (is_view(graph.node(source).op) || graph.node(source).op == Op::pad)
        source = graph.node(source).inputs[0];
      // Padding with zeros moves into the convolution later, so the rounding goes before it.
      Node pad = rounded.node(node.inputs[0]);
      Value& x = pad.op == Op::pad ? pad.inputs[0] : node.inputs[0];
      if (const CalibratedRange* range = range_of_value(source)) {
        x = rounded.add(rounding_of(x, range->quantization, graph.node(source).name));
        if (pad.op == Op::pad) node.inputs[0] = rounded.add(std::move(pad));
      }
    }
    copies.push_back(rounded.add(std::move(node)));
    if (const CalibratedRange* range = range_of_value(value); range && !range->only_for_layers)
      copies.back() =
          rounded.add(rounding_of(copies.back(), range->quantization, graph.node(value).name));
  }
  for (const auto& [value, name] : graph.outputs()) rounded.output(copies[value], name);
  return rounded;
}

Graph fuse_rounding(const Graph& graph) {
  return rewrite(graph, [](Rewriter& r, Value value) {
    const Node& rounding = r.at(value);
    if (!is_rounding(rounding)) return no_value;
    const Value x = rounding.inputs[0];
    if (r.type(x).codes == rounding.codes) return x;
    Node maker = r.at(x);
    if (r.type(x).codes || r.type(x).dtype != DType::float32 || !r.sole(x) ||
        !(is_layer(maker.op) || computes_on_codes(maker)))
      return no_value;
    maker.codes = rounding.codes;
    return r.add(std::move(maker));
  });
}

// A value is all codes if it comes from int8 layers and leads to one, by nodes that work on codes.
// Any other input of an int8 layer is rounded for that layer alone, so a transformer's residual
// stream, with its outliers, stays exact.
std::vector<Observed> values_to_calibrate(const Graph& graph) {
  const size_t count = graph.nodes().size();
  std::vector<bool> from_layers(count), wanted(count), multiplied(count), given_out(count);
  for (Value value = 0; value < std::ssize(graph.nodes()); ++value) {
    const Node& node = graph.node(value);
    const auto is_from_layers = [&](Value input) {
      return input == no_value || from_layers[input] || graph.node(input).op == Op::constant;
    };
    from_layers[value] =
        graph.type(value).dtype == DType::float32 &&
        (is_int8_layer(graph, node) ? is_from_layers(input_at(node, 3))
                                    : (hands_codes_on(node.op) || computes_on_codes(node)) &&
                                          std::ranges::all_of(node.inputs, is_from_layers));
  }
  for (const GraphOutput& output : graph.outputs()) given_out[output.value] = true;
  std::vector<Observed> observed;
  for (auto value = static_cast<Value>(count); value-- > 0;) {
    const Node& node = graph.node(value);
    const bool coded = wanted[value] && from_layers[value] && !given_out[value];
    if (is_view(node.op) || (coded && hands_codes_on(node.op))) {
      for (auto* flags : {&wanted, &multiplied, &given_out}) {
        if ((*flags)[value]) (*flags)[node.inputs[0]] = true;
      }
      continue;
    }
    if ((coded || multiplied[value]) && !node.name.empty() && !graph.type(value).codes)
      observed.push_back({value, !coded});
    if (is_int8_layer(graph, node)) {
      wanted[node.inputs[0]] = multiplied[node.inputs[0]] = true;
      if (coded && input_at(node, 3) != no_value) wanted[node.inputs[3]] = true;
    } else if (coded) {
      for (const Value input : node.inputs) wanted[input] = true;
    }
  }
  std::ranges::reverse(observed);
  return observed;
}

}  // namespace opsmith::graph
