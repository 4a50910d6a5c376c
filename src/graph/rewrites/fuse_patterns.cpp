// Models often write out in small steps what there is one operator for.

#include <cmath>
#include <limits>
#include <utility>

#include "graph/rewrites/rewrites.h"

namespace opsmith::graph {
namespace {

/// The operand of a function of one, or `no_value`.
Value argument_of(const Rewriter& r, Value value, Function function) {
  const std::vector<Value> operands = r.operands_of(value, function);
  return operands.empty() ? no_value : operands[0];
}

bool is_last_axis(const Rewriter& r, Value value, int64_t axis) {
  return axis + 1 == std::ssize(r.shape(value));
}

/// x * sigmoid(x) becomes SiLU, and x * hardsigmoid(x) hardswish.
Value find_swish(Rewriter& r, Value value) {
  return in_either_order(r.operands_of(value, Function::mul), [&](Value gate, Value x) {
    const bool hard = argument_of(r, gate, Function::hardsigmoid) == x;
    if (!hard && argument_of(r, gate, Function::sigmoid) != x) return no_value;
    return r.in_place_of(value, {.op = Op::map,
                                 .inputs = {x},
                                 .steps = {{hard ? Function::hardswish : Function::silu, {0}}}});
  });
}

/// x * rsqrt(mean(x^2) + epsilon) becomes an RMS norm.
Value find_rms_norm(Rewriter& r, Value value) {
  return in_either_order(r.operands_of(value, Function::mul), [&](Value factor, Value x) {
    const auto terms = r.operands_of(argument_of(r, factor, Function::rsqrt), Function::add);
    return in_either_order(terms, [&](Value mean, Value epsilon) {
      const Node* fold = r.match(mean, Op::reduce);
      const float small = r.number(epsilon).value_or(-1);
      if (fold == nullptr || fold->fold != Fold::mean || fold->axes.size() != 1 ||
          !is_last_axis(r, x, fold->axes[0]) || !(small >= 0) ||
          argument_of(r, fold->inputs[0], Function::square) != x || r.shape(value) != r.shape(x))
        return no_value;
      return r.in_place_of(
          value, {.op = Op::normalize, .inputs = {x}, .norm = Norm::rms, .epsilon = small});
    });
  });
}

/// norm(x) * w becomes a norm with a weight.
Value find_norm_weight(Rewriter& r, Value value) {
  return in_either_order(r.operands_of(value, Function::mul), [&](Value x, Value weight) {
    const Node* norm = r.match(x, Op::normalize);
    if (norm == nullptr || x == weight || !r.sole(x) || input_at(*norm, 1) != no_value ||
        input_at(*norm, 2) != no_value || r.shape(weight) != Shape{r.shape(x).back()})
      return no_value;
    Node weighted = *norm;
    set_input(weighted, 1, weight);
    return r.in_place_of(value, std::move(weighted));
  });
}

/// Whether the value is concat(-x[..., half:], x[..., :half]).
bool is_quarter_turn(const Rewriter& r, Value value, Value x) {
  const Node* joined = r.match(value, Op::concat);
  if (joined == nullptr || joined->inputs.size() != 2 || !is_last_axis(r, x, joined->axis))
    return false;
  const Size half = r.shape(x).back() / 2;
  const auto is_half = [&](Value part, const Size& first) {
    const Node* slice = r.match(part, Op::slice);
    return slice != nullptr && slice->inputs[0] == x && slice->axis == joined->axis &&
           slice->step == 1 && slice->sizes == Shape{first, half};
  };
  return 2 * half == r.shape(x).back() && is_half(joined->inputs[1], 0) &&
         is_half(argument_of(r, joined->inputs[0], Function::neg), half);
}

/// x * cos + (x turned by a quarter) * sin becomes rotary embedding.
Value find_rotary(Rewriter& r, Value value) {
  if (r.type(value).dtype != DType::float32) return no_value;
  return in_either_order(r.operands_of(value, Function::add), [&](Value first, Value second) {
    return in_either_order(r.operands_of(first, Function::mul), [&](Value x, Value cos) {
      return in_either_order(r.operands_of(second, Function::mul), [&](Value turned, Value sin) {
        if (!is_quarter_turn(r, turned, x) || r.shape(value) != r.shape(x) ||
            r.shape(cos) != r.shape(sin) || r.shape(cos).empty() ||
            !(r.shape(cos).back() == r.shape(x).back()))
          return no_value;
        return r.in_place_of(value, {.op = Op::rotary, .inputs = {x, cos, sin}});
      });
    });
  });
}

/// Takes off any multiplications and divisions by a number, and gathers them in `scale`.
Value without_factors(const Rewriter& r, Value value, float& scale) {
  for (const Function function : {Function::mul, Function::div}) {
    const std::vector<Value> operands = r.operands_of(value, function);
    for (size_t i = function == Function::div ? 1 : 0; i < operands.size(); ++i) {
      const float factor = r.number(operands[i]).value_or(0);
      if (!std::isnormal(factor) || r.shape(operands[1 - i]) != r.shape(value)) continue;
      scale = function == Function::div ? scale / factor : scale * factor;
      return without_factors(r, operands[1 - i], scale);
    }
  }
  return value;
}

/// Attention with these scores, if they are scale * query * key^T.
Value attention_of(Rewriter& r, Value value, Value scores, Value values,
                   FunctionRef<Value()> mask) {
  float scale = 1;
  const Value product = without_factors(r, scores, scale);
  const Node* matmul = r.match(product, Op::matmul);
  if (matmul == nullptr || !r.sole(scores) || !r.sole(product)) return no_value;
  const Value query = without_factors(r, matmul->inputs[0], scale), keys = matmul->inputs[1];
  const Shape& shape = r.shape(value);
  const auto has_same_batch = [&](Value x) {
    return r.shape(x).size() == shape.size() &&
           std::equal(shape.begin(), shape.end() - 2, r.shape(x).begin());
  };
  if (shape.size() > 4 || !has_same_batch(query) || !has_same_batch(keys) ||
      !has_same_batch(values))
    return no_value;
  const auto with_heads = [&](Value x) {
    Shape sizes = r.shape(x);
    sizes.insert(sizes.begin(), 4 - sizes.size(), 1);
    return shape.size() == 4 ? x : r.reshape(x, std::move(sizes));
  };
  const Value result =
      r.in_place_of(value, {.op = Op::attention,
                            .inputs = {with_heads(query), r.permute(with_heads(keys), {0, 1, 3, 2}),
                                       with_heads(values), mask()},
                            .scale = scale,
                            .keeps_nans = true});
  return shape.size() == 4 ? result : r.reshape(result, shape);
}

/// softmax(scores + mask) * values becomes attention, and so does a mask that fills in -infinity.
Value find_attention(Rewriter& r, Value value) {
  const Node* matmul = r.match(value, Op::matmul);
  const Node* softmax = matmul != nullptr ? r.match(matmul->inputs[0], Op::softmax) : nullptr;
  if (softmax == nullptr || !r.sole(matmul->inputs[0]) ||
      !is_last_axis(r, matmul->inputs[0], softmax->axis))
    return no_value;
  const Value masked = softmax->inputs[0], values = matmul->inputs[1];
  const auto with_mask = [&](Value scores, FunctionRef<Value()> mask) {
    const bool fits = r.sole(masked) && r.shape(scores) == r.shape(masked);
    return fits ? attention_of(r, value, scores, values, mask) : no_value;
  };
  if (const auto terms = r.operands_of(masked, Function::add); !terms.empty())
    return in_either_order(
        terms, [&](Value scores, Value mask) { return with_mask(scores, [&] { return mask; }); });
  const std::vector<Value> choice = r.operands_of(masked, Function::where);
  if (choice.empty()) return with_mask(masked, [] { return no_value; });
  constexpr float hidden = -std::numeric_limits<float>::infinity();
  if (r.number(choice[2]) == hidden) return with_mask(choice[1], [&] { return choice[0]; });
  if (r.number(choice[1]) != hidden) return no_value;
  return with_mask(choice[2], [&] {
    static constexpr bool no = false;
    return r.apply(Function::equal, {choice[0], r.add(Constant{{&no, {}}})});
  });
}

/// The heads [batch, heads, length, width] that the value repeats, each several times in a row.
Value before_repeating(const Rewriter& r, Value value) {
  const Node* merged = r.match(value, Op::reshape);
  const Node* expand = merged != nullptr ? r.match(merged->inputs[0], Op::expand) : nullptr;
  if (expand == nullptr || expand->sizes.size() != 5) return no_value;
  const Shape &wide = expand->sizes, &shape = r.shape(value);
  const bool repeats = r.shape(expand->inputs[0]) == Shape{wide[0], wide[1], 1, wide[3], wide[4]} &&
                       shape == Shape{wide[0], wide[1] * wide[2], wide[3], wide[4]};
  return repeats ? expand->inputs[0] : no_value;
}

/// Attention to repeated keys and values becomes attention with grouped heads.
Value find_grouped_heads(Rewriter& r, Value value) {
  const Node* attention = r.match(value, Op::attention);
  if (attention == nullptr) return no_value;
  const Value sources[] = {before_repeating(r, attention->inputs[1]),
                           before_repeating(r, attention->inputs[2])};
  if (sources[0] == no_value || sources[1] == no_value ||
      !(r.shape(sources[0])[1] == r.shape(sources[1])[1]))
    return no_value;
  Node grouped = *attention;
  for (const int i : {0, 1}) {
    Shape shape = r.shape(sources[i]);
    shape.erase(shape.begin() + 2);
    grouped.inputs[1 + i] = r.reshape(sources[i], std::move(shape));
  }
  return r.add(std::move(grouped));
}

}  // namespace

Graph fuse_patterns(Graph graph) {
  // A second round sees through the views that the first has made.
  for (int round = 0; round < 2; ++round) {
    const size_t before = graph.nodes().size();
    graph = rewrite(graph, [](Rewriter& r, Value value) {
      for (const auto rule : {find_swish, find_rms_norm, find_norm_weight, find_rotary,
                              find_attention, find_grouped_heads}) {
        if (const Value found = rule(r, value); found != no_value) return found;
      }
      return no_value;
    });
    if (graph.nodes().size() == before) break;
    graph = simplify(std::move(graph));
  }
  return graph;
}

}  // namespace opsmith::graph
