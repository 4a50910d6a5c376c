#include "graph/rewrites/rewrites.h"

#include <utility>

namespace opsmith::graph {

Graph rewritten(const Context& context, Graph graph, const CompileOptions& options,
                std::vector<Observed>& observed) {
  const Rewrites& on = options.rewrites;
  graph = pruned(graph);
  if (on.simplify) graph = simplify(std::move(graph));
  graph = insert_rounding(graph, options.ranges);
  graph = fold_constants(context, std::move(graph), !on.fold_constants);
  if (on.simplify) graph = simplify(std::move(graph));
  if (on.fold_norms) graph = fold_norms(context, graph);
  graph = quantize_layers(context, graph);
  if (on.fuse_patterns) graph = fuse_patterns(std::move(graph));
  if (on.fuse_epilogues) graph = fuse_epilogues(context, graph);
  // A joined layer has one name for several values, so calibration could not tell them apart.
  if (on.join_products && !options.for_calibration) graph = join_products(context, graph);
  if (on.fuse_maps) graph = fuse_maps(std::move(graph));
  if (on.fuse_quantization) graph = fuse_rounding(graph);
  if (!options.for_calibration) return graph;

  observed = values_to_calibrate(graph);
  Graph floats = emptied(graph);
  for (Node node : graph.nodes()) {
    node.quantize_input = node.scales_by_block = false;
    floats.add(std::move(node));
  }
  for (const auto& [value, name] : graph.outputs()) floats.output(value, name);
  return floats;
}

}  // namespace opsmith::graph
