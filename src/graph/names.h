#pragma once

// The names of a graph's enumerations, as files and messages spell them.

#include <algorithm>
#include <span>
#include <string>
#include <string_view>

#include "base/check.h"
#include "opsmith/graph.h"

namespace opsmith::graph {

/// Each list is in the order of its enumeration.
std::span<const std::string_view> names_of(Op);
std::span<const std::string_view> names_of(Function);
std::span<const std::string_view> names_of(Fold);
std::span<const std::string_view> names_of(Norm);
std::span<const std::string_view> names_of(Pooling);
std::span<const std::string_view> names_of(BadIds);
/// Only the types that a value can have.
std::span<const std::string_view> names_of(DType);

template <class Enum>
std::string_view name_in_list(Enum value) {
  const auto number = static_cast<size_t>(value);
  Check("graph").that(number < names_of(value).size(), "number {} is not one of {} to {}", number,
                      names_of(value).front(), names_of(value).back());
  return names_of(value)[number];
}

template <class Enum>
Enum parse_name(std::string_view name) {
  const auto names = names_of(Enum{});
  const auto found = std::ranges::find(names, name);
  Check("graph").that(found != names.end(), "'{}' is not one of {} to {}", name, names.front(),
                      names.back());
  return static_cast<Enum>(found - names.begin());
}

/// As in "[batch, 384]".
std::string text_of(const Shape& shape);
/// Names come from files, and a terminal would obey a control character in one.
std::string printable(std::string text);
/// The operator, with what has been fused into it, as in "linear + residual + gelu".
std::string summary_of(const Node& node);
/// For an error: as in "linear 'head'", or "linear, node 12".
std::string label_of(const Node& node, Value value);

}  // namespace opsmith::graph
