#include "graph/symbols.h"

#include <algorithm>
#include <set>

#include "base/arithmetic.h"
#include "base/index_array.h"
#include "graph/names.h"
#include "graph/types.h"

namespace opsmith::graph {

void count_ids(const Graph& graph, std::span<const ConstView> inputs,
               std::vector<int64_t>& counts) {
  const Check check("program");
  check.that(inputs.size() == graph.inputs().size(), "it takes {} inputs, got {}",
             graph.inputs().size(), inputs.size());
  counts.clear();
  for (const Symbol& symbol : graph.symbols()) {
    if (!symbol.counts) continue;
    const auto [input, keys, first, end] = *symbol.counts;
    const ConstView& lengths = inputs[input];
    const std::string& name = graph.node(graph.inputs()[input]).name;
    check.index_vector(name, lengths);
    check.has_address(name, lengths);
    const IndexArray values{lengths.data(), lengths.dtype() == DType::int64};
    const int64_t samples = lengths.size(0) / keys;
    int64_t total = 0;
    for (int64_t i = first * samples; i < end * samples; ++i) {
      const int64_t length = values[i * lengths.stride(0)];
      check.that(below(length, max_elements - total), "{}[{}] is {}, which no bag can hold", name,
                 i, length);
      total += length;
    }
    counts.push_back(total);
  }
}

SymbolValues::SymbolValues(const Graph& graph, std::span<const ConstView> inputs,
                           std::span<const int64_t> counts) {
  const Check check("program");
  for (const Symbol& symbol : graph.symbols()) {
    if (!symbol.counts) continue;
    const int64_t count = counts[values_.size()];
    check.that(count >= symbol.min && count <= symbol.max, "it was compiled for {}, got {}",
               range_of(symbol), count);
    values_[symbol.name] = count;
  }
  const auto refuse = [&](size_t i, const std::string& more, const char* advice = "") {
    const Node& node = graph.node(graph.inputs()[i]);
    check.fail("input {} must have shape {}{}, got {}{}",
               node.name.empty() ? to_text(i) : node.name, text_of(node.sizes), more,
               inputs[i].shape(), advice);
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
      if (evaluate(sizes[axis]) == inputs[i].size(axis)) continue;
      refuse(i, with_values(sizes),
             sizes[axis].constant() ? ". A size can vary only if it is compiled with dynamic_shapes"
                                    : "");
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
  for (const Symbol& symbol : graph.symbols()) {
    Check("program").that(symbol.counts ? below(symbol.counts->input, std::ssize(graph.inputs()))
                                        : given.contains(symbol.name),
                          "no input has {} as a size", symbol.name);
  }
}

std::vector<const Symbol*> loose_lengths(const Graph& graph) {
  std::set<std::string> binding;
  const auto bind = [&](const Shape& sizes) {
    for (const Size& size : sizes)
      std::ranges::copy(size.symbols(), std::inserter(binding, binding.end()));
  };
  const auto sole_symbol = [&](const Node& node) -> const Symbol* {
    if (node.op != Op::input || node.sizes.size() != 1) return nullptr;
    const auto found = std::ranges::find(graph.symbols(), node.sizes[0].text(), &Symbol::name);
    return found == graph.symbols().end() || found->counts ? nullptr : &*found;
  };
  for (const Requirement& requirement : graph.requirements()) bind({requirement.nonzero});
  for (const GraphOutput& output : graph.outputs()) bind(graph.type(output.value).shape);
  for (const Node& node : graph.nodes()) {
    if (sole_symbol(node) == nullptr) bind(node.sizes);
    const bool is_pooled = node.op == Op::embedding && pools(node);
    // Ids and their factors must be equally many, which a run checks only through their symbol.
    const Value factors = is_pooled ? input_at(node, 2) : no_value;
    const bool agree =
        factors == no_value ||
        (graph.node(factors).op == Op::input && graph.node(node.inputs[0]).op == Op::input &&
         graph.type(factors).shape == graph.type(node.inputs[0]).shape);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.inputs[i] != no_value && graph.node(node.inputs[i]).op == Op::input &&
          !(is_pooled && agree && i != 1))
        bind(graph.type(node.inputs[i]).shape);
    }
  }
  std::vector<const Symbol*> loose;
  for (const Value input : graph.inputs()) {
    const Symbol* symbol = sole_symbol(graph.node(input));
    loose.push_back(symbol != nullptr && !binding.contains(symbol->name) ? symbol : nullptr);
  }
  return loose;
}

std::string range_of(const Symbol& symbol) {
  return symbol.max == INT64_MAX
             ? format_text("{} at least {}", symbol.name, symbol.min)
             : format_text("{} from {} to {}", symbol.name, symbol.min, symbol.max);
}

}  // namespace opsmith::graph
