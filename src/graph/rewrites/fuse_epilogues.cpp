// What comes just before or after a layer moves into it, which saves a pass over memory.

#include <algorithm>
#include <utility>

#include "graph/rewrites/rewrites.h"

namespace opsmith::graph {
namespace {

/// Whether the value is a layer's, which nothing else reads and which could still take a clamp.
bool takes_clamp(const Rewriter& r, Value value) {
  const Node& layer = r.at(value);
  return is_layer(layer.op) && !layer.codes && !layer.summed && r.sole(value) &&
         layer.clamp == Clamp{};
}

/// The layer, if nothing else reads its result, and no step follows its residual yet.
const Node* open_layer(const Rewriter& r, Value value) {
  const Node& layer = r.at(value);
  const bool open = takes_clamp(r, value) && (layer.gated || layer.activation == Activation::none);
  return open ? &layer : nullptr;
}

/// layer + x becomes a layer with a residual.
Value fuse_residual(Rewriter& r, Value value) {
  return in_either_order(r.operands_of(value, Function::add), [&](Value x, Value other) {
    const Node* layer = open_layer(r, x);
    if (layer == nullptr || x == other || input_at(*layer, 3) != no_value ||
        r.shape(x) != r.shape(other))
      return no_value;
    Node fused = *layer;
    set_input(fused, 3, other);
    return r.in_place_of(value, std::move(fused));
  });
}

/// f(layer) becomes a layer with an activation.
Value fuse_activation(Rewriter& r, Value value) {
  constexpr std::pair<Function, Activation> activations[] = {
      {Function::gelu, Activation::gelu},       {Function::gelu_tanh, Activation::gelu_tanh},
      {Function::silu, Activation::silu},       {Function::hardswish, Activation::hardswish},
      {Function::sigmoid, Activation::sigmoid}, {Function::tanh, Activation::tanh}};
  for (const auto& [function, activation] : activations) {
    const std::vector<Value> operands = r.operands_of(value, function);
    const Node* layer = operands.empty() ? nullptr : open_layer(r, operands[0]);
    if (layer == nullptr || layer->gated) continue;
    Node fused = *layer;
    fused.activation = activation;
    return r.in_place_of(value, std::move(fused));
  }
  return no_value;
}

/// clamp(layer), such as a ReLU, becomes a layer with a clamp.
Value fuse_clamp(Rewriter& r, Value value) {
  const std::vector<Value> operands = r.operands_of(value, Function::clamp);
  if (operands.empty() || !takes_clamp(r, operands[0])) return no_value;
  Node fused = r.at(operands[0]);
  fused.clamp = r.at(value).steps[0].bounds;
  return r.in_place_of(value, std::move(fused));
}

/// f(linear(x)) * linear(x), as in SwiGLU, becomes one gated layer.
Value fuse_gate(const Context& context, Rewriter& r, Value value) {
  return in_either_order(r.operands_of(value, Function::mul), [&](Value first, Value second) {
    const Node *gate = r.match(first, Op::linear), *other = r.match(second, Op::linear);
    if (gate == nullptr || other == nullptr || first == second ||
        open_layer(r, second) == nullptr || !r.sole(first) || gate->clamp != Clamp{} ||
        r.shape(first) != r.shape(second))
      return no_value;
    std::vector<LayerConstants> parts;
    for (const Node* layer : {gate, other}) {
      const Value bias = input_at(*layer, 2);
      parts.push_back({r.constant(layer->inputs[1]), r.constant(bias)});
      if (parts.back().weights == nullptr || !r.sole(layer->inputs[1]) ||
          (bias != no_value && parts.back().bias == nullptr))
        return no_value;
    }
    if (!can_join(*gate, *parts[0].weights, *other, *parts[1].weights)) return no_value;
    Node fused = *gate;
    fused.gated = true;
    set_joined_constants(context, r, fused, parts);
    return r.in_place_of(value, std::move(fused));
  });
}

/// convolution(pad(x, 0)) becomes a convolution with more padding.
Value fuse_padding(Rewriter& r, Value value) {
  const Node& layer = r.at(value);
  const Node* pad = layer.op == Op::convolution ? r.match(layer.inputs[0], Op::pad) : nullptr;
  if (pad == nullptr || layer.transposed || r.number(pad->inputs[1]) != 0.0F) return no_value;
  Node fused = layer;
  fused.inputs[0] = pad->inputs[0];
  const size_t rank = pad->sizes.size() / 2;
  for (size_t i = 0; i < 2 * rank; ++i) {
    const size_t axis = i % rank;
    const int64_t more = pad->sizes[i].constant().value_or(-1);
    if (more < 0 || more > (axis < 2 ? 0 : 1024)) return no_value;
    auto& padding = i < rank ? fused.window.padding_before : fused.window.padding_after;
    if (axis >= 2) padding[axis + 2 - rank] += more;
  }
  return r.add(std::move(fused));
}

/// norm(a + b) becomes a norm with a residual.
Value fuse_sum_into_norm(Rewriter& r, Value value) {
  const Node* norm = r.match(value, Op::normalize);
  if (norm == nullptr || input_at(*norm, 3) != no_value || !r.sole(norm->inputs[0]))
    return no_value;
  const std::vector<Value> terms = r.operands_of(norm->inputs[0], Function::add);
  if (terms.empty() || r.shape(terms[0]) != r.shape(terms[1])) return no_value;
  Node fused = *norm;
  fused.inputs[0] = terms[0];
  set_input(fused, 3, terms[1]);
  return r.add(std::move(fused));
}

}  // namespace

Graph fuse_epilogues(const Context& context, const Graph& graph) {
  return rewrite(graph, [&](Rewriter& r, Value value) {
    for (const auto rule :
         {fuse_residual, fuse_activation, fuse_clamp, fuse_padding, fuse_sum_into_norm}) {
      if (const Value found = rule(r, value); found != no_value) return found;
    }
    return fuse_gate(context, r, value);
  });
}

}  // namespace opsmith::graph
