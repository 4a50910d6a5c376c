#pragma once

// Finding a graph's symbols from the shapes of its inputs.

#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "opsmith/graph.h"

namespace opsmith::graph {

/// Reads the inputs' lengths, and sets `counts` to the value of each symbol that counts ids.
void count_ids(const Graph& graph, std::span<const ConstView> inputs, std::vector<int64_t>& counts);

class SymbolValues {
 public:
  /// Refuses inputs that the graph is not for. The graph must outlive this.
  SymbolValues(const Graph& graph, std::span<const ConstView> inputs,
               std::span<const int64_t> counts);

  int64_t evaluate(const Size& size) const;

 private:
  std::map<std::string_view, int64_t> values_;
};

/// Checks that the inputs are enough to find every symbol.
void check_symbols_are_given(const Graph& graph);

/// For each input, the symbol that is its length, if that matters to nothing but pooled lookups,
/// and otherwise null. Requests differ in how many ids they have, and need no new plan for that.
std::vector<const Symbol*> loose_lengths(const Graph& graph);

/// As in "batch from 1 to 64".
std::string range_of(const Symbol& symbol);

}  // namespace opsmith::graph
