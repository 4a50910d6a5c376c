#include "graph/symbols.h"

#include <algorithm>
#include <set>

#include "graph/names.h"

namespace opsmith::graph {

SymbolValues::SymbolValues(const Graph& graph, std::span<const ConstView> inputs) {
  const Check check("program");
  check.that(inputs.size() == graph.inputs().size(), "it takes {} inputs, got {}",
             graph.inputs().size(), inputs.size());
  const auto refuse = [&](size_t i, const std::string& more) {
    const Node& node = graph.node(graph.inputs()[i]);
    check.fail("input {} must have shape {}{}, got {}", node.name.empty() ? to_text(i) : node.name,
               text_of(node.sizes), more, inputs[i].shape());
  };
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Node& node = graph.node(graph.inputs()[i]);
    check.dtype("input " + (node.name.empty() ? to_text(i) : node.name), inputs[i], node.dtype);
    if (inputs[i].rank() != std::ssize(node.sizes)) refuse(i, "");
    for (int axis = 0; axis < inputs[i].rank(); ++axis) {
      const auto linear = node.sizes[axis].as_linear();
      if (!linear || values_.contains(linear->symbol)) continue;
      const int64_t value =
          ((Size(inputs[i].size(axis)) - linear->offset) / linear->factor).constant().value_or(0);
      const Symbol& symbol = *std::ranges::find(graph.symbols(), linear->symbol, &Symbol::name);
      if (value < symbol.min || value > symbol.max) refuse(i, " with " + range_of(symbol));
      values_[symbol.name] = value;
    }
  }
  const auto with_values = [&](const Shape& sizes) {
    std::set<std::string> names;
    for (const Size& size : sizes)
      std::ranges::copy(size.symbols(), std::inserter(names, names.end()));
    std::string text;
    for (const std::string& name : names)
      text +=
          format_text(text.empty() ? ", where {} is {}" : " and {} is {}", name, values_.at(name));
    return text;
  };
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Shape& sizes = graph.node(graph.inputs()[i]).sizes;
    for (int axis = 0; axis < inputs[i].rank(); ++axis) {
      if (evaluate(sizes[axis]) != inputs[i].size(axis)) refuse(i, with_values(sizes));
    }
  }
  for (const Requirement& requirement : graph.requirements()) {
    if (evaluate(requirement.nonzero) == 0)
      check.fail("it was compiled for inputs whose shapes satisfy {}, and these do not{}",
                 requirement.text, with_values({requirement.nonzero}));
  }
}

int64_t SymbolValues::evaluate(const Size& size) const {
  return size.evaluate([&](std::string_view name) { return values_.at(name); });
}

void check_symbols_are_given(const Graph& graph) {
  std::set<std::string_view> given;
  for (const Value input : graph.inputs()) {
    for (const Size& size : graph.node(input).sizes) {
      if (const auto linear = size.as_linear()) given.insert(linear->symbol);
    }
  }
  for (const Symbol& symbol : graph.symbols())
    Check("program").that(given.contains(symbol.name), "no input has {} as a size", symbol.name);
}

std::string range_of(const Symbol& symbol) {
  return symbol.max == INT64_MAX
             ? format_text("{} at least {}", symbol.name, symbol.min)
             : format_text("{} from {} to {}", symbol.name, symbol.min, symbol.max);
}

}  // namespace opsmith::graph
