// What depends on no input is computed once, by running it as a program of its own.

#include <algorithm>
#include <utility>

#include "graph/constants.h"
#include "graph/rewrites/rewrites.h"
#include "graph/run_plan.h"

namespace opsmith::graph {
namespace {

/// A matrix is decoded for every reader that does not take it as weights.
Graph decode_matrices(const Context& context, const Graph& graph) {
  std::map<const Constant*, Value> copies;
  const auto plain = [&](Rewriter& r, Value value) {
    const Constant* constant = r.constant(value);
    if (constant == nullptr || !constant->matrix) return value;
    if (!copies.contains(constant)) copies[constant] = r.add(decoded(context, *constant));
    return copies[constant];
  };
  return rewrite(graph, [&](Rewriter& r, Value value) {
    Node node = r.at(value);
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      if (i != weights_position(node.op)) node.inputs[i] = plain(r, node.inputs[i]);
    }
    return node.inputs == r.at(value).inputs ? no_value : r.add(std::move(node));
  });
}

/// The nodes that can be computed now. A layer must wait until its weights have been, and a
/// table's rows may change.
std::vector<bool> computable_nodes(const Graph& graph) {
  std::vector<bool> computable;
  for (const Node& node : graph.nodes()) {
    bool known = node.op != Op::input && node.op != Op::check && node.op != Op::embedding &&
                 node.op != Op::cached_attention && node.op != Op::all_reduce && !node.summed &&
                 std::ranges::all_of(node.sizes,
                                     [](const Size& size) { return size.constant().has_value(); });
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      const Value input = node.inputs[i];
      known = known && (input == no_value ||
                        (is_prepared_input(node.op, i) ? graph.node(input).op == Op::constant
                                                       : computable[input]));
    }
    computable.push_back(known);
  }
  return computable;
}

/// The computable values that the rest of the graph reads.
std::vector<Value> values_to_fold(const Graph& graph, const std::vector<bool>& computable,
                                  bool only_weights) {
  std::vector<bool> wanted(computable.size()), prepared(computable.size());
  for (const GraphOutput& output : graph.outputs()) wanted[output.value] = !only_weights;
  std::vector<Value> values;
  for (auto value = static_cast<Value>(computable.size()); value-- > 0;) {
    const Node& node = graph.node(value);
    // An expansion takes no memory until it is folded, and codes must stay codes for their layers.
    const bool stays = !prepared[value] && (node.op == Op::expand || graph.type(value).codes);
    if (computable[value] && !stays) {
      if (wanted[value] && node.op != Op::constant) values.push_back(value);
      if (wanted[value] || !only_weights) continue;
    }
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      const Value input = node.inputs[i];
      if (input == no_value) continue;
      prepared[input] = prepared[input] || prepared[value] || is_prepared_input(node.op, i);
      wanted[input] = wanted[input] || prepared[input] ||
                      (!only_weights && (wanted[value] || !computable[value]));
    }
  }
  return values;
}

std::map<Value, Constant> compute(const Context& context, const Graph& graph,
                                  const std::vector<bool>& computable,
                                  const std::vector<Value>& values) {
  Graph part;
  std::vector<Value> copies;
  for (Node node : graph.nodes()) {
    for (Value& input : node.inputs) input = input == no_value ? no_value : copies[input];
    // The caller keeps the memory for as long as this takes, so it need not be copied.
    if (node.op == Op::constant && !node.constant->owner) {
      Constant borrowed = *node.constant;
      borrowed.owner = node.constant;
      node = node_of(std::move(borrowed));
    }
    copies.push_back(computable[copies.size()] ? part.add(std::move(node)) : no_value);
  }
  for (const Value value : values) part.output(copies[value]);
  const Compiled compiled(context, pruned(part));
  RunPlan plan = RunBuilder(context, compiled, INT64_MAX).build({});
  std::map<Value, Constant> results;
  std::vector<View> outputs;
  for (const Value value : values) {
    results[value] = new_array(graph.type(value).dtype, plan.output_shapes[outputs.size()]);
    outputs.push_back(writable(results[value].array));
  }
  const Buffer memory(plan.bytes());
  plan.bind({}, outputs, memory.data());
  plan.run(context, 0, std::ssize(plan.calls), memory);
  return results;
}

}  // namespace

Graph fold_constants(const Context& context, Graph graph, bool only_weights) {
  graph = decode_matrices(context, graph);
  for (;;) {
    const std::vector<bool> computable = computable_nodes(graph);
    const std::vector<Value> values = values_to_fold(graph, computable, only_weights);
    if (values.empty()) return graph;
    auto results = compute(context, graph, computable, values);
    graph = rewrite(graph, [&](Rewriter& r, Value) {
      auto result = results.extract(r.original());
      return result ? r.add(std::move(result.mapped())) : no_value;
    });
  }
}

}  // namespace opsmith::graph
