#pragma once

// The passes that make a graph fast. `rewritten` runs them in this order.

#include <vector>

#include "graph/compiled.h"
#include "graph/rewrites/rewriter.h"

namespace opsmith::graph {

/// With `for_calibration`, it lists the values to watch in `observed`.
Graph rewritten(const Context& context, Graph graph, const CompileOptions& options,
                std::vector<Observed>& observed);

/// Drops views that change nothing, and merges views and equal nodes.
Graph simplify(Graph graph);
/// Rounds the values that have a range, each in a node of its own that no pass fuses through.
Graph insert_rounding(const Graph& graph, const CalibratedRanges& ranges);
/// Computes the values that depend on no input, or with `only_weights` those that layers prepare.
Graph fold_constants(const Context& context, Graph graph, bool only_weights);
Graph fold_norms(const Context& context, const Graph& graph);
/// Gives weights the formats that their nodes ask for.
Graph quantize_layers(const Context& context, const Graph& graph);
Graph fuse_patterns(Graph graph);
Graph fuse_epilogues(const Context& context, const Graph& graph);
Graph join_products(const Context& context, const Graph& graph);
Graph fuse_maps(Graph graph);
Graph fuse_rounding(const Graph& graph);

/// One rank's share of a graph that has been through the passes above. The ranks' shares together
/// give each of them the whole graph's outputs.
Graph share_of(const Context& context, const Graph& graph, int rank, int ranks);

/// The values that are better kept as codes, in order.
std::vector<Observed> values_to_calibrate(const Graph& graph);

/// Whether linear nodes with no residual can be one, with their weights one after another.
bool can_join(const Node& a, const Constant& a_weights, const Node& b, const Constant& b_weights);

struct LayerConstants {
  const Constant* weights;
  const Constant* bias;  ///< It may be null.
};
/// Gives `layer` the weights and biases of all of these.
void set_joined_constants(const Context& context, Rewriter& rewriter, Node& layer,
                          std::span<const LayerConstants> parts);

}  // namespace opsmith::graph
