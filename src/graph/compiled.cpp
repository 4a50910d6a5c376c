#include "graph/compiled.h"

#include <utility>

#include "base/prefetch.h"
#include "formats/table.h"
#include "graph/constants.h"
#include "graph/names.h"
#include "graph/rewrites/rewriter.h"
#include "graph/symbols.h"
#include "graph/types.h"

namespace opsmith::graph {
namespace {

struct ConstantUses {
  bool packed = false;
  bool read = false;
};

std::vector<ConstantUses> uses_of_constants(const Graph& graph) {
  std::vector<ConstantUses> uses(graph.nodes().size());
  const auto read_plainly = [&](Value value) {
    const Node& node = graph.node(value);
    Check("program").that(node.op != Op::constant || !node.constant->matrix,
                          "{} is a matrix of codes, so it can only be weights",
                          label_of(node, value));
    uses[value].read = true;
  };
  for (const Node& node : graph.nodes()) {
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      const Value input = node.inputs[i];
      if (input == no_value) continue;
      if (is_prepared_input(node.op, i) && graph.node(input).op != Op::constant)
        Check("program").fail("input {} of {} must not depend on the inputs or their sizes", i,
                              label_of(node, static_cast<Value>(&node - graph.nodes().data())));
      if (i != weights_position(node.op)) {
        read_plainly(input);
      } else {
        (is_layer(node.op) ? uses[input].packed : uses[input].read) = true;
      }
    }
  }
  for (const GraphOutput& output : graph.outputs()) read_plainly(output.value);
  return uses;
}

/// What is left of a constant once it is packed, or else a contiguous copy that it owns.
Constant kept_form(const Context& context, Constant constant, bool read) {
  bool whole = constant.owner != nullptr;
  for (ConstView* array : arrays_of(constant)) {
    // The core knows PyTorch's 8-bit floats only by their size, and a file has no name for that.
    if (array->dtype() == DType::opaque1)
      *array = {array->data(), DType::uint8, array->shape(), array->strides()};
    whole = whole && array->contiguous();
    if (!read) *array = {nullptr, array->dtype(), array->shape()};
  }
  if (!read) constant.owner = nullptr;
  return !read || whole ? constant : copy_of(context, constant);
}

PreparedLayer prepare_layer(const Context& context, const Graph& graph, const Node& node,
                            const ConstView& packed) {
  const Constant& weights = *graph.node(node.inputs[1]).constant;
  const Value bias = input_at(node, 2), residual = input_at(node, 3);
  const bool integers =
      node.quantize_input &&
      (node.op == Op::linear ? traits_of(matrix_of(weights).format).largest_integer > 0
                             : takes_codes(weights));
  CodedArrays coded;
  if (integers && takes_codes(weights)) coded.x = graph.type(node.inputs[0]).codes;
  if (residual != no_value && coded.x) coded.residual = graph.type(residual).codes;
  // Floats could bring a NaN, which only the separate rounding step would notice.
  if (coded.x && (residual == no_value || coded.residual)) coded.out = node.codes;
  const ConstView terms = bias == no_value ? ConstView() : graph.node(bias).constant->array;
  if (node.op == Op::linear) {
    return {PreparedLinear(context, packed,
                           {.bias = terms,
                            .min = node.clamp.min,
                            .max = node.clamp.max,
                            .quantize_input = integers && !coded.x,
                            .activation = node.activation,
                            .gated = node.gated,
                            .coded = coded}),
            coded};
  }
  return {PreparedConvolution(context, packed, convolution_of(node),
                              {.bias = terms,
                               .min = node.clamp.min,
                               .max = node.clamp.max,
                               .quantize_input = integers && !coded.x,
                               .activation = node.activation,
                               .coded = coded}),
          coded};
}

}  // namespace

Compiled::Compiled(const Context& context, Graph given, const Rewrites& chosen)
    : graph(emptied(given)), isa(context.isa()), rewrites(chosen) {
  check_symbols_are_given(given);
  const std::vector<ConstantUses> uses = uses_of_constants(given);
  std::vector<Node> nodes(given.nodes().begin(), given.nodes().end());
  const std::vector<GraphOutput> outputs(given.outputs().begin(), given.outputs().end());
  // From here on each constant has one owner, so its memory goes as soon as it has been packed.
  given = Graph();

  const auto packed_bytes = [&](size_t i) {
    return uses[i].packed ? packed_weights_bytes(isa, matrix_of(*nodes[i].constant)) : 0;
  };
  int64_t offset = 0;
  for (size_t i = 0; i < nodes.size(); ++i) offset += round_up(packed_bytes(i), cache_line);
  packed_memory = Buffer(std::exchange(offset, 0));
  last_readers.assign(nodes.size(), no_value);
  for (Value value = 0; value < std::ssize(nodes); ++value) {
    Node& node = nodes[value];
    try {
      if (uses[value].packed) {
        const View bytes(packed_memory.data<uint8_t>() + offset, {packed_bytes(value)});
        pack_weights(context, matrix_of(*node.constant), bytes);
        packed[value] = bytes;
        offset += round_up(bytes.bytes(), cache_line);
      }
      if (node.op == Op::constant)
        node.constant =
            std::make_shared<Constant>(kept_form(context, *node.constant, uses[value].read));
      if (is_layer(node.op))
        layers.emplace(value, prepare_layer(context, graph, node, packed.at(node.inputs[1])));
    } catch (const Error& error) {
      Check("program").fail("at {}: {}", label_of(node, value), error.what());
    }
    for (const Value input : node.inputs) {
      if (input != no_value) last_readers[input] = value;
    }
    graph.add(std::move(node));
  }
  for (const GraphOutput& output : outputs) {
    graph.output(output.value, output.name);
    last_readers[output.value] = INT32_MAX;
  }
  loose = loose_lengths(graph);
}

}  // namespace opsmith::graph
