#include "graph/compiled.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/prefetch.h"
#include "formats/table.h"
#include "graph/constants.h"
#include "graph/names.h"
#include "graph/rewrites/rewriter.h"
#include "graph/symbols.h"
#include "graph/types.h"
#include "ops/gemm/packed_weights.h"

namespace opsmith::graph {
namespace {

struct ConstantUses {
  bool packed = false;
  bool read = false;
  bool looked_up = false;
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
        (packs_weights(node.op) ? uses[input].packed : uses[input].looked_up) = true;
      }
    }
  }
  for (const GraphOutput& output : graph.outputs()) read_plainly(output.value);
  // A lookup reads a matrix where it is packed, so that a tied embedding is held once.
  for (Value value = 0; value < std::ssize(uses); ++value) {
    ConstantUses& own = uses[value];
    own.read = own.read || (own.looked_up && !(own.packed && graph.node(value).constant->matrix));
  }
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
  }
  if (!read) constant = deferred(std::move(constant), nullptr);
  return !read || whole ? constant : copy_of(context, constant);
}

PreparedLayer prepare_layer(const Context& context, const Graph& graph, const Node& node,
                            const ConstView& packed) {
  const Constant& weights = *graph.node(node.inputs[1]).constant;
  const Value bias = input_at(node, 2), residual = input_at(node, 3);
  const LinearOptions wanted = input_options(context, node, packed);
  const bool integers =
      node.op == Op::linear ? wanted.quantize_input : node.quantize_input && takes_codes(weights);
  CodedArrays coded;
  if (integers && takes_codes(weights) && !node.scales_by_block && !node.summed)
    coded.x = graph.type(node.inputs[0]).codes;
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
                            .coded = coded,
                            .scales_by_block = wanted.scales_by_block}),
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

/// Calls `body(value)` for each node, and names the node in any error.
void for_each_node(std::span<const Node> nodes, std::span<const Value> values, const auto& body) {
  for (const Value value : values) {
    try {
      body(value);
    } catch (const Error& error) {
      Check("program").fail("at {}: {}", label_of(nodes[value], value), error.what());
    }
  }
}

}  // namespace

LinearOptions input_options(const Context& context, const Node& node, const ConstView& packed) {
  const ops::gemm::PackedWeights weights(Check("program"), context.isa(), packed);
  const bool integers = node.quantize_input && weights.takes_integers();
  return {.quantize_input = integers,
          .scales_by_block = integers && node.scales_by_block && weights.takes_blocks()};
}

Compiled::Compiled(const Context& context, Graph given, const Rewrites& chosen)
    : graph(emptied(given)), isa(context.isa()), rewrites(chosen) {
  check_symbols_are_given(given);
  const std::vector<ConstantUses> uses = uses_of_constants(given);
  std::vector<Node> nodes(given.nodes().begin(), given.nodes().end());
  const std::vector<GraphOutput> outputs(given.outputs().begin(), given.outputs().end());
  // From here on each constant has one owner, so its memory goes as soon as it has been packed.
  given = Graph();

  std::vector<Value> values(nodes.size());
  std::iota(values.begin(), values.end(), 0);
  std::vector<int64_t> sizes(nodes.size());
  int64_t offset = 0;
  for_each_node(nodes, values, [&](Value value) {
    if (uses[value].packed)
      sizes[value] = packed_weights_bytes(isa, matrix_of(*nodes[value].constant));
    offset += round_up(sizes[value], cache_line);
  });
  packed_memory = Buffer(std::exchange(offset, 0));
  for (const Value value : values) {
    if (uses[value].packed)
      packed[value] = {packed_memory.data<uint8_t>() + offset, {sizes[value]}};
    offset += round_up(sizes[value], cache_line);
  }
  // The largest goes first, so that little has been packed yet while it is in memory twice.
  std::vector<Value> by_size = values;
  std::ranges::sort(by_size, {}, [&](Value value) { return std::pair(-sizes[value], value); });
  for_each_node(nodes, by_size, [&](Value value) {
    auto& constant = nodes[value].constant;
    if (nodes[value].op != Op::constant) return;
    const Constant whole = loaded(context, *constant);
    if (uses[value].packed) pack_weights(context, matrix_of(whole), writable(packed[value]));
    constant = std::make_shared<Constant>(kept_form(context, whole, uses[value].read));
  });
  last_readers.assign(nodes.size(), no_value);
  for_each_node(nodes, values, [&](Value value) {
    const Node& node = nodes[value];
    if (is_layer(node.op))
      layers.emplace(value, prepare_layer(context, graph, node, packed.at(node.inputs[1])));
    for (const Value input : node.inputs) {
      if (input != no_value) last_readers[input] = value;
    }
    graph.add(node);
  });
  for (const GraphOutput& output : outputs) {
    graph.output(output.value, output.name);
    last_readers[output.value] = INT32_MAX;
  }
  loose = loose_lengths(graph);
}

}  // namespace opsmith::graph
