#include "graph/file/graph_text.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "graph/constants.h"
#include "graph/file/json.h"
#include "graph/names.h"

namespace opsmith::graph {
namespace {

// Each record lists its fields once, for both reading and writing. A field is left out where it has
// its default.

#define OPSMITH_FIELD(name) visit(#name, &Record::name)

template <class Record>
void for_each_field(const auto& visit) {
  if constexpr (std::is_same_v<Record, Node>) {
    OPSMITH_FIELD(op), OPSMITH_FIELD(inputs), OPSMITH_FIELD(name), OPSMITH_FIELD(dtype);
    OPSMITH_FIELD(sizes), OPSMITH_FIELD(axes), OPSMITH_FIELD(axis), OPSMITH_FIELD(step);
    OPSMITH_FIELD(steps), OPSMITH_FIELD(fold), OPSMITH_FIELD(accumulates),
        OPSMITH_FIELD(descending);
    OPSMITH_FIELD(window), OPSMITH_FIELD(groups), OPSMITH_FIELD(transposed);
    OPSMITH_FIELD(output_padding), OPSMITH_FIELD(ceil_mode), OPSMITH_FIELD(count_padding);
    OPSMITH_FIELD(align_corners), OPSMITH_FIELD(norm), OPSMITH_FIELD(epsilon),
        OPSMITH_FIELD(causal);
    OPSMITH_FIELD(scale), OPSMITH_FIELD(interleaved), OPSMITH_FIELD(activation),
        OPSMITH_FIELD(clamp);
    OPSMITH_FIELD(gated), OPSMITH_FIELD(quantize_input), OPSMITH_FIELD(weight_format);
    OPSMITH_FIELD(codes), OPSMITH_FIELD(message), OPSMITH_FIELD(keeps_nans);
    OPSMITH_FIELD(padding_row), OPSMITH_FIELD(features), OPSMITH_FIELD(keys);
    OPSMITH_FIELD(by_lengths), OPSMITH_FIELD(bad_ids), OPSMITH_FIELD(soft_cap);
    OPSMITH_FIELD(scales_by_block), OPSMITH_FIELD(summed);
  } else if constexpr (std::is_same_v<Record, Feature>) {
    OPSMITH_FIELD(table), OPSMITH_FIELD(key), OPSMITH_FIELD(pooling), OPSMITH_FIELD(padding_id);
  } else if constexpr (std::is_same_v<Record, Table>) {
    OPSMITH_FIELD(name), OPSMITH_FIELD(width), OPSMITH_FIELD(type), OPSMITH_FIELD(id_count);
    OPSMITH_FIELD(keyed), OPSMITH_FIELD(automatic_range);
  } else if constexpr (std::is_same_v<Record, IdCount>) {
    OPSMITH_FIELD(input), OPSMITH_FIELD(keys), OPSMITH_FIELD(first), OPSMITH_FIELD(end);
  } else if constexpr (std::is_same_v<Record, Step>) {
    OPSMITH_FIELD(function), OPSMITH_FIELD(operands), OPSMITH_FIELD(dtype), OPSMITH_FIELD(bounds);
    OPSMITH_FIELD(alpha);
  } else if constexpr (std::is_same_v<Record, Window>) {
    OPSMITH_FIELD(size), OPSMITH_FIELD(stride), OPSMITH_FIELD(dilation);
    OPSMITH_FIELD(padding_before), OPSMITH_FIELD(padding_after);
  } else if constexpr (std::is_same_v<Record, WeightFormat>) {
    OPSMITH_FIELD(format), OPSMITH_FIELD(scale_dtype), OPSMITH_FIELD(block_rows);
    OPSMITH_FIELD(block_columns), OPSMITH_FIELD(offsets), OPSMITH_FIELD(zero_point);
  } else if constexpr (std::is_same_v<Record, ConstScaledMatrix>) {
    OPSMITH_FIELD(format), OPSMITH_FIELD(columns), OPSMITH_FIELD(block_rows);
    OPSMITH_FIELD(block_columns), OPSMITH_FIELD(zero_point), OPSMITH_FIELD(adds_offsets);
    OPSMITH_FIELD(factor_columns);
  } else if constexpr (std::is_same_v<Record, Clamp>) {
    OPSMITH_FIELD(min), OPSMITH_FIELD(max);
  } else if constexpr (std::is_same_v<Record, Quantization>) {
    OPSMITH_FIELD(scale), OPSMITH_FIELD(zero_point);
  } else if constexpr (std::is_same_v<Record, Symbol>) {
    OPSMITH_FIELD(name), OPSMITH_FIELD(min), OPSMITH_FIELD(max), OPSMITH_FIELD(counts);
  } else if constexpr (std::is_same_v<Record, Requirement>) {
    OPSMITH_FIELD(nonzero), OPSMITH_FIELD(text);
  } else {
    static_assert(std::is_same_v<Record, GraphOutput>);
    OPSMITH_FIELD(value), OPSMITH_FIELD(name);
  }
}

#undef OPSMITH_FIELD

template <class T>
concept Optional = requires(T value) { value.has_value(); };
template <class T>
concept List = requires(T value) { value.begin(); } && !std::is_same_v<T, std::string>;

template <class T>
Json written(const T& value) {
  if constexpr (std::is_same_v<T, Activation> || std::is_same_v<T, NumberFormat> ||
                std::is_same_v<T, RowType>) {
    return name_of(value);
  } else if constexpr (std::is_enum_v<T>) {
    return name_in_list(value);
  } else if constexpr (std::is_same_v<T, Size>) {
    return value.constant() ? Json(value.constant().value_or(0)) : Json(value.text());
  } else if constexpr (std::is_same_v<T, float>) {
    return std::isfinite(value) ? Json(value)
                                : Json(std::isnan(value) ? "nan"
                                       : value < 0       ? "-inf"
                                                         : "inf");
  } else if constexpr (std::is_integral_v<T> || std::is_same_v<T, std::string>) {
    return value;
  } else if constexpr (Optional<T>) {
    return value ? written(*value) : Json();
  } else if constexpr (List<T>) {
    Json list = Json::array();
    for (const auto& entry : value) list.push_back(written(entry));
    return list;
  } else {
    static const T defaults{};
    Json record = Json::object();
    for_each_field<T>([&](const char* name, auto field) {
      if (!(value.*field == defaults.*field)) record[name] = written(value.*field);
    });
    return record;
  }
}

/// JSON has no infinities or NaN, so they are spelled as strings.
double real_of(const Json& json) {
  using Limits = std::numeric_limits<double>;
  if (json == "inf" || json == "-inf")
    return json == "inf" ? Limits::infinity() : -Limits::infinity();
  return json == "nan" ? Limits::quiet_NaN() : json.get<double>();
}

/// `others` is how many of a record's fields the caller reads itself.
template <class T>
void read_into(const Json& json, T& value, size_t others = 0) {
  if constexpr (std::is_same_v<T, Activation>) {
    value = parse_activation(string_of(json));
  } else if constexpr (std::is_same_v<T, NumberFormat>) {
    value = parse_number_format(string_of(json));
  } else if constexpr (std::is_same_v<T, RowType>) {
    value = parse_row_type(string_of(json));
  } else if constexpr (std::is_enum_v<T>) {
    value = parse_name<T>(string_of(json));
  } else if constexpr (std::is_same_v<T, Size>) {
    value = json.is_string() ? Size::parse(string_of(json)) : Size(0) + integer_of(json);
  } else if constexpr (std::is_same_v<T, float>) {
    value = static_cast<float>(real_of(json));
  } else if constexpr (std::is_same_v<T, bool> || std::is_same_v<T, std::string>) {
    value = json.get<T>();
  } else if constexpr (std::is_integral_v<T>) {
    Check("graph").that(std::in_range<T>(integer_of(json)), "{} is too large", integer_of(json));
    value = static_cast<T>(integer_of(json));
  } else if constexpr (Optional<T>) {
    if (!json.is_null()) read_into(json, value.emplace());
  } else if constexpr (List<T>) {
    const Json::array_t& list = list_of(json);
    if constexpr (requires { value.resize(0); }) value.resize(list.size());
    Check("graph").that(list.size() == value.size(), "a pair has {} entries", list.size());
    for (size_t i = 0; i < list.size(); ++i) read_into(list[i], value[i]);
  } else {
    const auto& record = json.get_ref<const Json::object_t&>();
    for_each_field<T>([&](const char* name, auto field) {
      const auto found = record.find(name);
      if (found == record.end()) return;
      read_into(found->second, value.*field);
      ++others;
    });
    Check("graph").that(others == record.size(), "a record has a field that this release lacks");
  }
}

template <class T>
T read_as(const Json& json, size_t others = 0) {
  T value{};
  read_into(json, value, others);
  return value;
}

Constant number_constant(const Json& number, DType dtype) {
  Constant constant = new_array(dtype, {});
  const auto put = [&](auto value) {
    std::memcpy(writable(constant.array).data(), &value, size_of(dtype));
  };
  Check("graph").that(dtype != DType::float16 && dtype != DType::bfloat16, "a number cannot be {}",
                      dtype);
  // An integer's low bytes come first, so they are also its value in a narrower type.
  dtype == DType::float32   ? put(static_cast<float>(real_of(number)))
  : dtype == DType::float64 ? put(real_of(number))
                            : put(integer_of(number));
  return constant;
}

/// Gives a matrix its codes, scales, offsets and factors, as far as it has them.
Constant with_arrays(ConstScaledMatrix matrix, std::vector<Constant> parts) {
  const size_t others = parts.size() - (matrix.factor_columns != 0 ? 1 : 0);
  Check("graph").that(others >= 1 && others <= 3, "a matrix cannot have {} arrays", parts.size());
  matrix.codes = parts[0].array;
  if (others > 1) matrix.scales = parts[1].array;
  if (others > 2) matrix.offsets = parts[2].array;
  if (others < parts.size()) matrix.factors = parts.back().array;
  const bool owned = parts[0].owner != nullptr;
  return {.matrix = matrix,
          .owner = owned ? std::make_shared<std::vector<Constant>>(std::move(parts)) : nullptr};
}

Constant constant_from(const Json& json, DType dtype, ArrayNamed array_named) {
  if (json.contains("number")) return number_constant(json.at("number"), dtype);
  const Json::array_t& names = list_of(json.at("arrays"));
  const bool is_matrix = json.contains("matrix");
  Check("graph").that(!names.empty() && names.size() <= (is_matrix ? 4 : 1),
                      "a constant cannot have {} arrays", names.size());
  if (!is_matrix) return array_named(string_of(names[0]), false);
  std::vector<Constant> parts;
  for (const Json& name : names) parts.push_back(array_named(string_of(name), true));
  const auto matrix = read_as<ConstScaledMatrix>(json.at("matrix"));
  if (!parts[0].load) return with_arrays(matrix, std::move(parts));
  return deferred(with_arrays(matrix, parts), [matrix, parts](const Context& context) {
    std::vector<Constant> arrays;
    for (const Constant& part : parts) arrays.push_back(loaded(context, part));
    return with_arrays(matrix, std::move(arrays));
  });
}

}  // namespace

Graph graph_from_text(std::string_view text, ArrayNamed array_named) {
  return reading_json("the graph", [&] {
    const Json json = Json::parse(text);
    Graph graph;
    for (const Json& symbol : list_of(json.at("symbols"))) graph.symbol(read_as<Symbol>(symbol));
    for (const Json& each : list_of(json.at("requirements")))
      graph.require(read_as<Requirement>(each));
    if (json.contains("tables")) {
      for (const Json& table : list_of(json.at("tables"))) graph.table(read_as<Table>(table));
    }
    for (const Json& entry : list_of(json.at("nodes"))) {
      auto node = read_as<Node>(entry, entry.count("constant"));
      if (node.op == Op::constant) {
        node.constant = std::make_shared<Constant>(
            constant_from(entry.at("constant"), node.dtype, array_named));
      }
      graph.add(std::move(node));
    }
    for (const Json& entry : list_of(json.at("outputs"))) {
      auto [value, name] = read_as<GraphOutput>(entry);
      graph.output(value, std::move(name));
    }
    graph.notes = string_of(json.at("notes"));
    if (json.contains("properties")) {
      for (const auto& [name, numbers] : json.at("properties").get_ref<const Json::object_t&>())
        read_into(numbers, graph.properties[name]);
    }
    return graph;
  });
}

std::string array_name(Value value, const Constant& constant, size_t part) {
  constexpr std::string_view endings[] = {"", ".scales", ".offsets", ".factors"};
  const auto& matrix = constant.matrix;
  return format_text("{}{}", value,
                     endings[part == 2 && matrix && !matrix->offsets.present() ? 3 : part]);
}

std::string graph_to_text(const Graph& graph) {
  Json nodes = written(graph.nodes());
  for (Value value = 0; value < std::ssize(graph.nodes()); ++value) {
    nodes[value]["op"] = name_of(graph.node(value).op);
    if (graph.node(value).op != Op::constant) continue;
    Constant constant = *graph.node(value).constant;
    Json& entry = nodes[value]["constant"];
    for (size_t part = 0; part < arrays_of(constant).size(); ++part)
      entry["arrays"].push_back(array_name(value, constant, part));
    if (constant.matrix) entry["matrix"] = written(*constant.matrix);
  }
  Json json{{"symbols", written(graph.symbols())}, {"requirements", written(graph.requirements())},
            {"tables", written(graph.tables())},   {"nodes", std::move(nodes)},
            {"outputs", written(graph.outputs())}, {"notes", graph.notes}};
  for (const auto& [name, numbers] : graph.properties) json["properties"][name] = numbers;
  return reading_json("a name in the graph", [&] { return json.dump(); });
}

CalibratedRanges ranges_from_text(std::string_view text) {
  return reading_json("the table of ranges", [&] {
    CalibratedRanges ranges;
    const Json json = Json::parse(text);
    for (const auto& [name, entry] : json.get_ref<const Json::object_t&>())
      ranges[name] = {{read_as<float>(entry.at(0)), integer_of(entry.at(1))},
                      entry.at(2).get<bool>()};
    return ranges;
  });
}

std::string ranges_to_text(const CalibratedRanges& ranges) {
  Json json = Json::object();
  for (const auto& [name, range] : ranges)
    json[name] = {range.quantization.scale, range.quantization.zero_point, range.only_for_layers};
  return json.dump();
}

}  // namespace opsmith::graph
