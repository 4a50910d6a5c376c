#include "graph/names.h"

namespace opsmith {
namespace graph {

std::span<const std::string_view> names_of(Op) {
  static constexpr std::string_view names[] = {"input",
                                               "constant",
                                               "size",
                                               "arange",
                                               "reshape",
                                               "permute",
                                               "slice",
                                               "expand",
                                               "concat",
                                               "pad",
                                               "gather",
                                               "scatter",
                                               "check",
                                               "map",
                                               "reduce",
                                               "scan",
                                               "sort",
                                               "matmul",
                                               "pool_rows",
                                               "embedding",
                                               "interaction",
                                               "jagged_attention",
                                               "hstu_attention",
                                               "lookup",
                                               "linear",
                                               "convolution",
                                               "max_pool",
                                               "average_pool",
                                               "resize",
                                               "softmax",
                                               "normalize",
                                               "attention",
                                               "rotary",
                                               "experts",
                                               "cached_attention",
                                               "all_reduce"};
  static_assert(std::size(names) == static_cast<size_t>(Op::all_reduce) + 1);
  return names;
}

std::span<const std::string_view> names_of(Function) {
  static constexpr std::string_view names[] = {
      "cast",    "abs",        "neg",       "square",      "sqrt",        "rsqrt",
      "clamp",   "leaky_relu", "elu",       "hardsigmoid", "hardswish",   "sigmoid",
      "silu",    "tanh",       "round",     "trunc",       "ceil",        "floor",
      "gelu",    "gelu_tanh",  "exp",       "log",         "erf",         "expm1",
      "log1p",   "sin",        "cos",       "tan",         "asin",        "acos",
      "atan",    "sinh",       "cosh",      "asinh",       "acosh",       "atanh",
      "div",     "atan2",      "add",       "sub",         "mul",         "minimum",
      "maximum", "pow",        "floor_div", "trunc_div",   "remainder",   "fmod",
      "bit_and", "bit_or",     "bit_xor",   "shift_left",  "shift_right", "check_index",
      "equal",   "not_equal",  "less",      "less_equal",  "where"};
  static_assert(std::size(names) == static_cast<size_t>(Function::where) + 1);
  return names;
}

std::span<const std::string_view> names_of(Fold) {
  static constexpr std::string_view names[] = {"sum",     "mean",   "min",   "max",
                                               "product", "argmin", "argmax"};
  static_assert(std::size(names) == static_cast<size_t>(Fold::argmax) + 1);
  return names;
}

std::span<const std::string_view> names_of(Norm) {
  static constexpr std::string_view names[] = {"layer", "rms", "group"};
  static_assert(std::size(names) == static_cast<size_t>(Norm::group) + 1);
  return names;
}

std::span<const std::string_view> names_of(Pooling) {
  static constexpr std::string_view names[] = {"sum", "mean", "none"};
  static_assert(std::size(names) == static_cast<size_t>(Pooling::none) + 1);
  return names;
}

std::span<const std::string_view> names_of(BadIds) {
  static constexpr std::string_view names[] = {"refused", "pruned", "repaired"};
  static_assert(std::size(names) == static_cast<size_t>(BadIds::repaired) + 1);
  return names;
}

std::span<const std::string_view> names_of(DType) {
  static constexpr std::string_view names[] = {"float32", "float16", "bfloat16", "float64", "int8",
                                               "int16",   "int32",   "int64",    "uint8",   "bool"};
  static_assert(std::size(names) == static_cast<size_t>(DType::boolean) + 1);
  return names;
}

std::string text_of(const Shape& shape) {
  std::string text;
  for (const Size& size : shape) text += (text.empty() ? "" : ", ") + size.text();
  return "[" + text + "]";
}

std::string printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 127; }, '?');
  return text;
}

std::string summary_of(const Node& node) {
  std::string text;
  const auto add = [&](bool present, std::string_view part) {
    if (present) text += format_text(text.empty() ? "{}" : " + {}", part);
  };
  const bool adds = node.op == Op::linear || node.op == Op::convolution || node.op == Op::normalize;
  if (node.op == Op::normalize) text = format_text("{}_norm", name_in_list(node.norm));
  add(node.op == Op::reduce, name_in_list(node.fold));
  for (const Step& step : node.steps) add(true, name_of(step.function));
  add(text.empty(), name_of(node.op));
  add(node.gated, "gate");
  add(adds && node.inputs.size() > 3 && node.inputs[3] != no_value, "residual");
  add(node.activation != Activation::none, name_of(node.activation));
  add(node.clamp != Clamp{}, "clamp");
  add(node.summed, "all_reduce");
  add(node.codes.has_value(), "codes");
  return text;
}

std::string label_of(const Node& node, Value value) {
  return node.name.empty() ? format_text("{}, node {}", name_of(node.op), value)
                           : format_text("{} '{}'", name_of(node.op), printable(node.name));
}

}  // namespace graph

std::string_view name_of(Op op) { return graph::name_in_list(op); }
std::string_view name_of(Function function) { return graph::name_in_list(function); }

}  // namespace opsmith
