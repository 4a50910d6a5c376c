// The rewrites that change a layer's weights: folding norms into them, and quantizing them.

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/rows.h"
#include "base/unaligned.h"
#include "formats/table.h"
#include "graph/constants.h"
#include "graph/names.h"
#include "graph/rewrites/rewrites.h"
#include "ops/common/contiguous.h"
#include "runtime/tasks.h"

namespace opsmith::graph {
namespace {

/// A constant's value for each of a layer's outputs, if it varies along no other axis.
std::optional<std::vector<float>> by_output(const Rewriter& r, Value layer, Value terms) {
  const Constant* constant = r.constant(terms);
  const Shape& shape = r.shape(layer);
  if (constant == nullptr || constant->array.rank() > std::ssize(shape)) return {};
  const ConstView& array = constant->array;
  const int64_t channel_axis = r.at(layer).op == Op::linear ? std::ssize(shape) - 1 : 1;
  const int64_t count = shape[channel_axis].constant().value_or(0);
  const auto axis = static_cast<int>(channel_axis - (std::ssize(shape) - array.rank()));
  const bool varies = axis >= 0 && array.size(axis) == count;
  if (array.elements() != (varies ? count : 1)) return {};
  std::vector<float> values;
  for (int64_t n = 0; n < count; ++n) {
    values.push_back(
        read_unaligned<float>(array.as<std::byte>() + (varies ? n * array.byte_stride(axis) : 0)));
  }
  return values;
}

/// Multiplies each row of float32 weights, or else its scales, which leaves its codes exact.
std::optional<Constant> scaled_rows(const Context& context, const Constant& weights,
                                    const std::vector<float>& factors) {
  if (const auto& matrix = weights.matrix) {
    const ConstView& scales = matrix->scales;
    if (scales.rank() != 2 || scales.dtype() != DType::float32 || matrix->block_rows != 1 ||
        matrix->adds_offsets || weights.load)
      return {};
  }
  Constant scaled = copy_of(context, weights);
  const Rows rows = rows_of(scaled.matrix ? scaled.matrix->scales : scaled.array);
  for_each_range(context, rows.count, 8 * rows.width, [&](int64_t first, int64_t last) {
    for (int64_t n = first; n < last; ++n) {
      for (float& value : std::span(rows.at<float>(n), rows.width)) value *= factors[n];
    }
  });
  return scaled;
}

/// layer * c, layer / c, layer + c and layer - c become the layer, for a constant by output.
Value fold_terms(const Context& context, Rewriter& r, Value value, Function function, Value x,
                 Value constant) {
  const Node& layer = r.at(x);
  if (!is_layer(layer.op) || layer.codes || layer.summed || !r.sole(x) || layer.gated ||
      layer.activation != Activation::none || layer.clamp != Clamp{})
    return no_value;
  auto terms = by_output(r, x, constant);
  const Constant* weights = r.constant(layer.inputs[1]);
  const bool has_bias = input_at(layer, 2) != no_value;
  const Constant* old_bias = has_bias ? r.constant(layer.inputs[2]) : nullptr;
  if (!terms || weights == nullptr || has_bias != (old_bias != nullptr)) return no_value;
  for (float& term : *terms)
    term = function == Function::div ? 1 / term : function == Function::sub ? -term : term;
  if (!std::ranges::all_of(*terms, [](float term) { return std::isfinite(term); })) return no_value;

  Node folded = layer;
  const bool scales = function == Function::mul || function == Function::div;
  if (scales) {
    if (input_at(layer, 3) != no_value || !r.sole(layer.inputs[1])) return no_value;
    const auto scaled = scaled_rows(context, *weights, *terms);
    if (!scaled) return no_value;
    folded.inputs[1] = r.add(*scaled);
  }
  if (has_bias || !scales) {
    const Constant bias = new_array(DType::float32, {std::ssize(*terms)});
    const std::span values(writable(bias.array).as<float>(), terms->size());
    std::ranges::fill(values, 0);
    if (has_bias) copy_elements(context, old_bias->array, writable(bias.array));
    for (size_t n = 0; n < values.size(); ++n)
      values[n] = scales ? values[n] * (*terms)[n] : values[n] + (*terms)[n];
    set_input(folded, 2, r.add(bias));
  }
  return r.in_place_of(value, std::move(folded));
}

void check_float16(const Check& check, const ConstView& values, const ConstView& rounded) {
  for (int64_t i = 0; i < values.elements(); ++i) {
    const float value = values.as<float>()[i];
    check.that((rounded.as<uint16_t>()[i] & 0x7fff) != 0x7c00 || std::isinf(value),
               "a weight of {} overflows float16", value);
  }
}

Constant quantized(const Context& context, const Check& check, const ConstView& given,
                   const WeightFormat& wanted, const Node& layer) {
  const Contiguous values(context, given);
  const FormatTraits& format = traits_of(wanted.format);
  const int64_t rows = values.size(0), columns = values.size(1);
  check.that(wanted.block_rows >= 0 && wanted.block_columns >= 0, "its blocks are {} x {}",
             wanted.block_rows, wanted.block_columns);
  ConstScaledMatrix matrix{.codes = {}, .format = wanted.format, .columns = columns};
  if (format.is_float()) {
    matrix.codes = {nullptr, parse_name<DType>(format.name), values.shape()};
  } else {
    const auto blocks = [](int64_t count, int64_t block) {
      return block == 0 ? 1 : (count - 1) / block + 1;
    };
    matrix.codes = {nullptr,
                    format.held_as == "int8" ? DType::int8 : DType::uint8,
                    {rows, format.bytes_for(columns)}};
    matrix.scales = {nullptr,
                     wanted.scale_dtype,
                     {blocks(rows, wanted.block_rows), blocks(columns, wanted.block_columns)}};
    if (wanted.offsets) matrix.offsets = matrix.scales;
    matrix.block_rows = wanted.block_rows;
    matrix.block_columns = wanted.block_columns;
    matrix.zero_point = wanted.zero_point;
  }
  Constant result = allocated_like({.matrix = matrix});
  try {
    const ScaledMatrix out = writable(matrix_of(result));
    if (layer.op != Op::convolution)
      quantize_weights(context, values, out, ColumnImportance::inverse_variance);
    else if (layer.quantize_input && suits_quantize_filters(out))
      quantize_filters(context, values, layer.window.size[0] * layer.window.size[1], out);
    else
      quantize_weights(context, values, out, ColumnImportance::equal);
  } catch (const Error& error) {
    check.fail("{}", error.what());
  }
  if (wanted.format == NumberFormat::float16) check_float16(check, values, matrix_of(result).codes);
  return result;
}

}  // namespace

Graph fold_norms(const Context& context, const Graph& graph) {
  return rewrite(graph, [&](Rewriter& r, Value value) {
    using enum Function;
    for (const Function function : {mul, add, div, sub}) {
      const std::vector<Value> operands = r.operands_of(value, function);
      if (operands.empty()) continue;
      const auto fold = [&](Value x, Value constant) {
        return fold_terms(context, r, value, function, x, constant);
      };
      return function == mul || function == add ? in_either_order(operands, fold)
                                                : fold(operands[0], operands[1]);
    }
    return no_value;
  });
}

Graph quantize_layers(const Context& context, const Graph& graph) {
  // Layers that share their weights, and want one format, share the codes too.
  std::map<Value, std::vector<std::pair<WeightFormat, Value>>> made;
  return rewrite(graph, [&](Rewriter& r, Value value) {
    Node node = r.at(value);
    const int position = weights_position(node.op);
    if (!node.weight_format || position < 0) return no_value;
    const WeightFormat wanted = *std::exchange(node.weight_format, std::nullopt);
    Value& weights = node.inputs[position];
    const Constant* floats = r.constant(weights);
    if (floats == nullptr || floats->array.elements() == 0 ||
        wanted.format == NumberFormat::float32)
      return r.add(std::move(node));
    auto& versions = made[weights];
    auto found = std::ranges::find(versions, wanted, &std::pair<WeightFormat, Value>::first);
    if (found == versions.end()) {
      const std::string label = label_of(node, value);
      found = versions.insert(
          found, {wanted, r.add(quantized(context, Check(label), floats->array, wanted, node))});
    }
    weights = found->second;
    return r.add(std::move(node));
  });
}

}  // namespace opsmith::graph
