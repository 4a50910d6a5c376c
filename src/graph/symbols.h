#pragma once

// Finding a graph's symbols from the shapes of its inputs.

#include <map>
#include <span>
#include <string_view>

#include "opsmith/graph.h"

namespace opsmith::graph {

class SymbolValues {
 public:
  /// Refuses inputs that the graph is not for. The graph must outlive this.
  SymbolValues(const Graph& graph, std::span<const ConstView> inputs);

  int64_t evaluate(const Size& size) const;

 private:
  std::map<std::string_view, int64_t> values_;
};

/// Checks that the inputs' shapes are enough to find every symbol.
void check_symbols_are_given(const Graph& graph);

/// As in "batch from 1 to 64".
std::string range_of(const Symbol& symbol);

}  // namespace opsmith::graph
