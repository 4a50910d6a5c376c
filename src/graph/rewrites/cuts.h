#pragma once

// A cut is a range of a value along one axis. Most nodes can make a cut of their result from cuts
// of their inputs, and a layer can make it from some rows of its weights.

#include <optional>
#include <vector>

#include "graph/matrix_parts.h"
#include "graph/rewrites/rewriter.h"

namespace opsmith::graph {

struct Cut {
  Value value;
  int64_t axis;
  IndexRange range;

  auto operator<=>(const Cut&) const = default;
};

/// For each of the node's inputs, the cut of it that is needed, or nothing if all of it is. It
/// gives nothing at all if the cut can only be had by slicing the whole result.
std::optional<std::vector<std::optional<Cut>>> cuts_needed(const Rewriter& r, const Cut& cut);

/// The layers and the attention nodes that the cut reaches, which then do only a part of their
/// work.
std::vector<Cut> work_saved(const Rewriter& r, const Cut& cut);

/// Adds the nodes that make cuts, each one once.
class Cutter {
 public:
  explicit Cutter(const Context& context) : context_(context) {}

  Value make(Rewriter& r, const Cut& cut);
  /// Those rows of each of `groups` runs of a constant's.
  Value rows_of(Rewriter& r, Value weights, IndexRange rows, int64_t groups);

 private:
  Node cut_layer(Rewriter& r, Node layer, IndexRange rows);

  const Context& context_;
  std::map<Cut, Value> made_;
};

}  // namespace opsmith::graph
