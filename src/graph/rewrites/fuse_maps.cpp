#include <algorithm>
#include <utility>

#include "graph/rewrites/rewrites.h"

namespace opsmith::graph {
namespace {

/// One map that runs `inner`'s steps and then `outer`'s, which reads `inner` as `value`.
Node chained(const Node& inner, Value value, const Node& outer) {
  Node chain = outer;
  chain.inputs.clear();
  for (const Node* node : {&inner, &outer}) {
    for (const Value input : node->inputs) {
      if (input != value && std::ranges::count(chain.inputs, input) == 0)
        chain.inputs.push_back(input);
    }
  }
  chain.steps.clear();
  for (const Node* node : {&inner, &outer}) {
    const auto first_step = static_cast<int32_t>(chain.inputs.size() + chain.steps.size());
    const auto inputs = static_cast<int32_t>(node->inputs.size());
    for (Step step : node->steps) {
      for (int32_t& operand : step.operands) {
        if (operand >= inputs) {
          operand += first_step - inputs;
        } else if (node->inputs[operand] == value) {
          operand = first_step - 1;
        } else {
          operand = static_cast<int32_t>(std::ranges::find(chain.inputs, node->inputs[operand]) -
                                         chain.inputs.begin());
        }
      }
      chain.steps.push_back(std::move(step));
    }
  }
  return chain;
}

}  // namespace

// A map that is broadcast stays apart, since its steps would otherwise be repeated.
Graph fuse_maps(Graph graph) {
  return rewrite_fully(std::move(graph), [](Rewriter& r, Value value) {
    const Node& outer = r.at(value);
    if (outer.op != Op::map) return no_value;
    for (const Value input : outer.inputs) {
      const Node* inner = r.match(input, Op::map);
      if (inner == nullptr || !r.sole(input) || r.shape(input) != r.shape(value)) continue;
      Node chain = chained(*inner, input, outer);
      if (chain.inputs.size() <= max_map_inputs && chain.steps.size() <= max_map_steps)
        return r.add(std::move(chain));
    }
    return no_value;
  });
}

}  // namespace opsmith::graph
