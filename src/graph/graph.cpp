#include "opsmith/graph.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "graph/constants.h"
#include "graph/names.h"
#include "graph/types.h"
#include "ops/serving/live/base_rows.h"

namespace opsmith {

Size Graph::symbol(const Symbol& symbol) {
  const Check check("graph");
  Size size = Size::symbol(symbol.name);
  check.that(std::ssize(symbols_) < max_symbols, "there can be at most {} symbols", max_symbols);
  check.that(std::ranges::count(symbols_, symbol.name, &Symbol::name) == 0,
             "there is already a symbol {}", symbol.name);
  check.that(symbol.min >= 0 && symbol.min <= symbol.max, "{} cannot range from {} to {}",
             symbol.name, symbol.min, symbol.max);
  if (const auto& counts = symbol.counts) {
    check.that(counts->first >= 0 && counts->first < counts->end && counts->end <= counts->keys,
               "{} cannot count the keys from {} up to {} of {}", symbol.name, counts->first,
               counts->end, counts->keys);
  }
  symbols_.push_back(symbol);
  return size;
}

int64_t Graph::table(Table table) {
  ops::serving::check_table(Check("graph"), table);
  tables_.push_back(std::move(table));
  return std::ssize(tables_) - 1;
}

void Graph::check_symbols(const Size& size) const {
  for (const std::string& name : size.symbols()) {
    Check("graph").that(std::ranges::count(symbols_, name, &Symbol::name) == 1,
                        "{} has not been declared as a symbol", name);
  }
}

void Graph::require(Requirement requirement) {
  check_symbols(requirement.nonzero);
  requirements_.push_back(std::move(requirement));
}

Value Graph::add(Node node) {
  const auto value = static_cast<Value>(nodes_.size());
  Check("graph").that(value < max_nodes, "there can be at most {} nodes", max_nodes);
  for (const Size& size : node.sizes) check_symbols(size);
  const std::string label = graph::label_of(node, value);
  ValueType type = graph::type_of(Check(label), node, node.sizes, types_);
  Check(label).that(node.op != Op::constant || node.constant->matrix || !node.constant->load,
                    "only a matrix can be loaded later");
  if (node.op == Op::embedding) graph::check_features(Check(label), node, tables_);
  types_.push_back(std::move(type));
  if (node.op == Op::input) inputs_.push_back(value);
  nodes_.push_back(std::move(node));
  return value;
}

void Graph::output(Value value, std::string name) {
  Check("graph").that(below(value, std::ssize(nodes_)), "there is no value {} to give out", value);
  outputs_.push_back({value, std::move(name)});
}

Value Graph::input(std::string name, DType dtype, Shape shape) {
  return add({.op = Op::input, .name = std::move(name), .dtype = dtype, .sizes = std::move(shape)});
}

Value Graph::constant(ConstView array) {
  Check("graph").has_address("a constant", array);
  return add(graph::node_of({.array = array}));
}

Value Graph::constant(const ConstScaledMatrix& matrix) {
  for (const ConstView& array : {matrix.codes, matrix.scales, matrix.offsets, matrix.factors})
    Check("graph").has_address("a constant", array);
  return add(graph::node_of({.matrix = matrix}));
}

Value Graph::scalar(float value) {
  return add(graph::node_of(graph::copy_of(SerialContext(Isa::scalar), {.array = {&value, {}}})));
}

Value Graph::reshape(Value x, Shape shape) {
  return add({.op = Op::reshape, .inputs = {x}, .sizes = std::move(shape)});
}

Value Graph::permute(Value x, std::vector<int64_t> order) {
  return add({.op = Op::permute, .inputs = {x}, .axes = std::move(order)});
}

Value Graph::slice(Value x, int64_t axis, const Size& first, const Size& count) {
  return add({.op = Op::slice, .inputs = {x}, .sizes = {first, count}, .axis = axis});
}

Value Graph::apply(Function function, std::vector<Value> operands) {
  Step step{function, std::vector<int32_t>(operands.size())};
  std::iota(step.operands.begin(), step.operands.end(), 0);
  return add({.op = Op::map, .inputs = std::move(operands), .steps = {std::move(step)}});
}

Value Graph::cast(Value x, DType dtype) {
  return add({.op = Op::map, .inputs = {x}, .steps = {{Function::cast, {0}, dtype}}});
}

}  // namespace opsmith
