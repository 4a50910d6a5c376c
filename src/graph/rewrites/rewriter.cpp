#include "graph/rewrites/rewriter.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/unaligned.h"
#include "graph/constants.h"

namespace opsmith::graph {
namespace {

Node with_inputs_from(Node node, const std::vector<Value>& copies) {
  for (Value& input : node.inputs) input = input == no_value ? no_value : copies[input];
  return node;
}

}  // namespace

Graph emptied(const Graph& graph) {
  Graph empty;
  for (const Symbol& symbol : graph.symbols()) empty.symbol(symbol);
  for (const Requirement& requirement : graph.requirements()) empty.require(requirement);
  for (const Table& table : graph.tables()) empty.table(table);
  empty.notes = graph.notes;
  empty.properties = graph.properties;
  return empty;
}

std::vector<int32_t> reader_counts(const Graph& graph) {
  std::vector<int32_t> readers(graph.nodes().size());
  std::vector<Value> latest(readers.size(), no_value);
  for (const GraphOutput& output : graph.outputs()) ++readers[output.value];
  for (auto value = static_cast<Value>(readers.size()); value-- > 0;) {
    if (graph.node(value).op == Op::check) ++readers[value];
    if (readers[value] == 0) continue;
    for (const Value input : graph.node(value).inputs) {
      if (input != no_value && std::exchange(latest[input], value) != value) ++readers[input];
    }
  }
  return readers;
}

Graph pruned(const Graph& graph) {
  const std::vector<int32_t> readers = reader_counts(graph);
  Graph kept = emptied(graph);
  std::vector<Value> copies;
  for (const Node& node : graph.nodes()) {
    const bool needed = readers[copies.size()] > 0 || node.op == Op::input;
    copies.push_back(needed ? kept.add(with_inputs_from(node, copies)) : no_value);
  }
  for (const auto& [value, name] : graph.outputs()) kept.output(copies[value], name);
  return kept;
}

Graph rewrite(const Graph& graph, Rule rule) {
  const std::vector<int32_t> readers = reader_counts(graph);
  Rewriter rewriter(emptied(graph), rule);
  std::vector<Value> copies;
  for (const Node& old : graph.nodes()) {
    const Node node = with_inputs_from(old, copies);
    const auto first_new = static_cast<Value>(rewriter.nodes_.size());
    const Value copy = rewriter.add(node);
    // A new value has counted one reader, and a node's own input has counted the node.
    const bool counted = copy >= first_new || std::ranges::count(node.inputs, copy) > 0;
    rewriter.readers_[copy] += readers[rewriter.original_++] - (counted ? 1 : 0);
    copies.push_back(copy);
  }
  for (const auto& [value, name] : graph.outputs()) rewriter.graph_.output(copies[value], name);
  return pruned(rewriter.graph_);
}

Graph rewrite_fully(Graph graph, Rule rule) {
  for (size_t before = SIZE_MAX; graph.nodes().size() < before;) {
    before = graph.nodes().size();
    graph = rewrite(graph, rule);
  }
  return graph;
}

const Node* Rewriter::match(Value value, Op op) const {
  return value != no_value && at(value).op == op && !at(value).codes ? &at(value) : nullptr;
}

std::vector<Value> Rewriter::operands_of(Value value, Function function) const {
  const Node* map = match(value, Op::map);
  if (map == nullptr || map->steps.size() != 1 || map->steps[0].function != function) return {};
  std::vector<Value> operands;
  for (const int32_t operand : map->steps[0].operands) operands.push_back(map->inputs[operand]);
  // An input that no step reads could still widen the result.
  const auto is_read = [&](Value input) { return std::ranges::count(operands, input) > 0; };
  return std::ranges::all_of(map->inputs, is_read) ? operands : std::vector<Value>();
}

std::optional<float> Rewriter::number(Value value) const {
  const Constant* found = constant(value);
  if (found == nullptr || found->array.elements() != 1 || found->array.dtype() != DType::float32)
    return {};
  return read_unaligned<float>(found->array.data());
}

Value Rewriter::add(Node node) {
  const Value value = graph_.add(node);
  nodes_.push_back(std::move(node));
  types_.push_back(graph_.type(value));
  readers_.push_back(1);
  const Value replacement = rule_(*this, value);
  return replacement == no_value ? value : replacement;
}

Value Rewriter::add(Constant constant) { return add(node_of(std::move(constant))); }

Value Rewriter::apply(Function function, std::vector<Value> operands) {
  Step step{function, std::vector<int32_t>(operands.size())};
  std::iota(step.operands.begin(), step.operands.end(), 0);
  return add({.op = Op::map, .inputs = std::move(operands), .steps = {std::move(step)}});
}

Value Rewriter::in_place_of(Value value, Node node) {
  node.name = at(value).name;
  return add(std::move(node));
}

void set_input(Node& node, size_t position, Value value) {
  node.inputs.resize(std::max(node.inputs.size(), position + 1), no_value);
  node.inputs[position] = value;
}

Value in_either_order(const std::vector<Value>& operands, FunctionRef<Value(Value, Value)> match) {
  if (operands.size() != 2) return no_value;
  // The later one goes first, so that what it takes in has been computed before it.
  const auto [earlier, later] = std::minmax(operands[0], operands[1]);
  const Value found = match(later, earlier);
  return found != no_value ? found : match(earlier, later);
}

}  // namespace opsmith::graph
