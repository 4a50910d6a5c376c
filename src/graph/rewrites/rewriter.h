#pragma once

// How a graph is rewritten. Its nodes are copied in order to a new graph, and a rule may answer
// each with a value that equals it. A rule only ever adds nodes, so it cannot change what another
// reader sees, and whatever is left unread goes at the end.

#include <deque>
#include <optional>
#include <vector>

#include "graph/types.h"
#include "opsmith/function_ref.h"
#include "opsmith/graph.h"

namespace opsmith::graph {

class Rewriter;

/// Returns the value's replacement, or `no_value` to keep it.
using Rule = FunctionRef<Value(Rewriter&, Value)>;

/// The symbols, requirements, tables and notes of a graph, with no nodes.
Graph emptied(const Graph& graph);

Graph rewrite(const Graph& graph, Rule rule);
/// Repeats that for as long as the graph shrinks, since a node that loses readers may then match.
Graph rewrite_fully(Graph graph, Rule rule);

/// The graph with only its inputs and what its outputs need.
Graph pruned(const Graph& graph);
/// How many nodes read each value. Being an output or a check counts as one more.
std::vector<int32_t> reader_counts(const Graph& graph);

class Rewriter {
 public:
  /// These references stay valid.
  const Node& at(Value value) const { return nodes_[value]; }
  const ValueType& type(Value value) const { return types_[value]; }
  const Shape& shape(Value value) const { return types_[value].shape; }
  /// Whether only one node reads it, so that fusing it into that one repeats no work.
  bool sole(Value value) const { return readers_[value] <= 1; }

  /// The node, if it has this operator and does not round its result. Otherwise null.
  const Node* match(Value value, Op op) const;
  /// The operands, if the value is a map that applies just this function. Otherwise none.
  std::vector<Value> operands_of(Value value, Function function) const;
  /// The value of a float32 constant with one element.
  std::optional<float> number(Value value) const;
  /// Null unless the value is a constant.
  const Constant* constant(Value value) const {
    return match(value, Op::constant) ? at(value).constant.get() : nullptr;
  }

  /// Adds a node, to which the rule is applied too.
  Value add(Node node);
  Value add(Constant constant);
  Value reshape(Value x, Shape shape) {
    return add({.op = Op::reshape, .inputs = {x}, .sizes = std::move(shape)});
  }
  Value permute(Value x, std::vector<int64_t> order) {
    return add({.op = Op::permute, .inputs = {x}, .axes = std::move(order)});
  }
  Value apply(Function function, std::vector<Value> operands);
  /// Adds `node` under the name of the value whose place it takes, which calibration knows it by.
  Value in_place_of(Value value, Node node);

  /// The node of the old graph that is being copied.
  Value original() const { return original_; }

 private:
  friend Graph rewrite(const Graph& graph, Rule rule);
  Rewriter(Graph empty, Rule rule) : graph_(std::move(empty)), rule_(rule) {}

  Graph graph_;
  Rule rule_;
  std::deque<Node> nodes_;
  std::deque<ValueType> types_;
  std::vector<int32_t> readers_;
  Value original_ = 0;
};

/// Sets an input, and leaves out any before it that the node lacks.
void set_input(Node& node, size_t position, Value value);

/// Tries `match(a, b)` on the two operands of a commutative function, in both orders.
Value in_either_order(const std::vector<Value>& operands, FunctionRef<Value(Value, Value)> match);

}  // namespace opsmith::graph
