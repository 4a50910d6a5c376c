#pragma once

// The rules of each node: what it may be given, and the type that it makes.
//
// The same rules run twice. When a graph is built they see symbols, and let pass what they cannot
// decide. When a run is planned they see numbers, so that planning can trust every shape.

#include <optional>
#include <span>
#include <vector>

#include "base/check.h"
#include "opsmith/graph.h"

namespace opsmith::graph {

/// `types` has those of the earlier values, and `sizes` takes the place of the node's own.
ValueType type_of(const Check& check, const Node& node, const Shape& sizes,
                  std::span<const ValueType> types);

/// Checks an embedding node against the tables that it names.
void check_features(const Check& check, const Node& node, std::span<const Table> tables);
inline bool pools(const Node& embedding) { return embedding.features[0].pooling != Pooling::none; }

/// The types of a map's inputs, followed by those of its steps.
std::vector<DType> step_types(const Check& check, std::span<const Step> steps,
                              std::vector<DType> inputs);

/// The shape, if it has no symbols.
std::optional<Dims> fixed_shape(const Shape& shape);
Shape shape_of(const Dims& dims);

/// Input `position`, or `no_value` if the node has fewer.
inline Value input_at(const Node& node, size_t position) {
  return position < node.inputs.size() ? node.inputs[position] : no_value;
}

inline bool is_view(Op op) { return op >= Op::reshape && op <= Op::expand; }
inline bool is_layer(Op op) { return op == Op::linear || op == Op::convolution; }
inline bool is_float(DType dtype) { return dtype <= DType::float64; }

inline bool packs_weights(Op op) { return is_layer(op) || op == Op::experts; }

/// Which input is a node's weights, or -1.
inline int weights_position(Op op) { return packs_weights(op) ? 1 : op == Op::lookup ? 0 : -1; }
/// Whether an input is a node's weights or bias, which must be known before any run.
inline bool is_prepared_input(Op op, int64_t position) {
  return position == weights_position(op) || (is_layer(op) && position == 2);
}

inline Convolution convolution_of(const Node& node) {
  return {node.window, node.groups, node.transposed, node.output_padding};
}

}  // namespace opsmith::graph
